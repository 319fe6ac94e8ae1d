"""MALA's proposal and Hastings term, against torch's own Gaussian."""

import numpy as np
import torch
from torch.distributions import MultivariateNormal

from pyro_samplers.geometry import Dense, as_torch
from pyro_samplers.transitions import ZERO, State, scalar
from pyro_samplers.transitions.mala import langevin_proposal


def quartic(x):
    return State(x, -(x**4).sum() / 4, -(x**3), x, ZERO)


def test_the_hastings_term_is_that_of_the_textbook():
    factor = np.array([[1.0, 0.3, 0.0], [-0.5, 2.0, 0.1], [0.2, 0.0, 0.4]])
    covariance, h = torch.from_numpy(factor @ factor.T), scalar(0.3)

    def log_q(to, start):
        mean = start.position + h * covariance @ start.gradient
        return MultivariateNormal(mean, 2 * h * covariance).log_prob(to.position)

    current, metric = quartic(torch.randn(3).double()), as_torch(Dense.of(factor), h.device)
    proposed, log_forward, log_backward = langevin_proposal(quartic, metric, h, current)
    expected = log_q(current, proposed) - log_q(proposed, current)
    torch.testing.assert_close(log_backward - log_forward, expected)
