"""The derivative of the incomplete gamma function by its shape, against its integral."""

import math

import pytest
import torch
from scipy import integrate, special, stats

from pyro_samplers.target.patches.incomplete_gamma import with_shape_gradient


@pytest.mark.parametrize("a, x", [(0.01, 0.2), (0.7, 3.0), (5.0, 4.0), (2.0, 60.0), (400.0, 410.0)])
def test_both_derivatives(a, x):
    def integrand(t):
        return (math.log(t) - special.digamma(a)) * stats.gamma.pdf(t, a)

    by_shape = integrate.quad(integrand, x, x + 300, epsabs=0)[0]
    args = [torch.tensor(value, dtype=torch.float64, requires_grad=True) for value in (a, x)]
    found = torch.autograd.grad(with_shape_gradient(torch.igammac)(*args), args)
    assert list(map(float, found)) == pytest.approx([by_shape, -stats.gamma.pdf(x, a)], 1e-6, 0)
