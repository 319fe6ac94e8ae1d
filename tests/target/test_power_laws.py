"""Mass within rounding of an edge, under densities that have no formula of their own here."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats
from torch.distributions import constraints

from pyro_samplers import Langevin, importance_sample
from pyro_samplers.proposals import Prior
from pyro_samplers.target import ModelTarget
from tests.checks import assert_mean, assert_probability
from tests.running import draws_of, each_exact_kernel, run
from tests.target.models import log_density

pytestmark = pytest.mark.filterwarnings("error")


class Own(dist.TorchDistribution):
    """A user's own density, which happens to be that of ``like``."""

    arg_constraints = {}
    support = None

    def __init__(self, like, support, log_prob):
        self.support, self._log_prob, self.sample = support, log_prob, like.sample
        super().__init__(like.batch_shape, like.event_shape)

    def log_prob(self, value):
        return self._log_prob(value)


def own_beta(a, b, low=0.0, high=1.0):
    def log_prob(x):
        return (a - 1) * (x - low).log() + (b - 1) * (high - x).log()

    return Own(dist.Beta(a, b), constraints.interval(low, high), log_prob)


def own_gamma(a, low=0.0):
    def log_prob(x):
        return (a - 1) * (x - low).log() - x

    return Own(dist.Gamma(a, 1.0), constraints.greater_than(low), log_prob)


def own_betas(a):
    like = dist.Beta(a, a).to_event(1)
    return Own(like, like.support, lambda x: ((a - 1) * (x * (1 - x)).log()).sum(-1))


def alone(fn):
    return lambda: pyro.sample("x", fn)


SMALL = torch.tensor([0.02, 0.04, 0.06])
TWINS = {
    "Beta": (own_beta(0.05, 0.1), dist.Beta(0.05, 0.1)),
    "shifted Beta": (own_beta(0.05, 0.1, 3.0, 5.0), dist.Beta(0.05, 0.1)),
    "Gamma": (own_gamma(0.01), dist.Gamma(0.01, 1.0)),
    "shifted Gamma": (own_gamma(0.1, 2.0), dist.Gamma(0.1, 1.0)),
    "Betas": (own_betas(SMALL), dist.Beta(SMALL, SMALL).to_event(1)),
    "Dirichlet": (
        Own(dist.Dirichlet(SMALL), constraints.simplex, lambda x: ((SMALL - 1) * x.log()).sum(-1)),
        dist.Dirichlet(SMALL),
    ),
    "LKJ": (dist.LKJ(3, 0.05), dist.LKJCholesky(3, 0.05)),
}


@pytest.mark.parametrize("name", TWINS)
def test_far_out_the_density_is_that_of_the_exact_twin(name):
    size = ModelTarget(alone(TWINS[name][0])).unconstrained.size
    points = [[far, 0.3, -far / 2][:size] for far in (0.0, -200.0, -30.0, 3.0, 30.0)]
    if name == "LKJ":
        points = [[x / 4 for x in point] for point in points]
    own, twin = (torch.tensor([log_density(alone(fn), *x) for x in points]) for fn in TWINS[name])
    torch.testing.assert_close(own - own[0], twin - twin[0], rtol=1e-4, atol=2e-3)


def test_a_hand_written_beta_whose_shape_is_latent():
    def model():
        shape = pyro.sample("shape", dist.Uniform(0.02, 0.2))
        pyro.sample("x", own_beta(shape, shape))
        pyro.factor("normaliser", (2 * shape).lgamma() - 2 * shape.lgamma())

    mcmc = run(Langevin(model, backend="native"))
    assert_mean(draws_of(mcmc, "shape"), 0.11)
    assert_mean(draws_of(mcmc, "x"), 0.5)


def test_a_hand_written_gamma():
    draws = draws_of(run(Langevin(alone(own_gamma(0.002)), backend="native")), "x")
    assert_probability(draws > 1e-20, stats.gamma(0.002).sf(1e-20))


@each_exact_kernel
def test_piles_that_a_factor_makes(kernel_class):
    def model():
        shape = pyro.sample("shape", dist.Uniform(0.05, 0.1))
        x = pyro.sample("x", dist.Uniform(3.0, 4.0))
        normaliser = (3 * shape).lgamma() - shape.lgamma() - (2 * shape).lgamma()
        pyro.factor("pile", own_beta(shape, 2 * shape, 3.0, 4.0).log_prob(x) + normaliser)

    mcmc = run(kernel_class(model, backend="native"))
    assert_mean(draws_of(mcmc, "shape"), 0.075)
    assert_mean(draws_of(mcmc, "x"), 3 + 1 / 3)


def test_a_correlation_matrix_that_may_be_all_but_singular():
    draws = draws_of(run(Langevin(alone(dist.LKJ(2, 0.05)), backend="native")), "x")
    assert_mean(draws[..., 1, 0] ** 2, 1 / (2 * 0.05 + 1))


def ordered(scale):
    base = dist.Normal(0.0, scale).expand([3])
    return dist.TransformedDistribution(base, dist.transforms.OrderedTransform())


def test_an_ordered_vector_keeps_a_small_gap_after_a_large_one():
    free = torch.tensor([-90.0, 120.0, -70.0])
    expected = dist.Normal(0.0, 60.0).log_prob(free).sum().item()
    assert log_density(alone(ordered(60.0)), *free.tolist()) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("fn", [own_beta(0.05, 0.05), ordered(10.0)], ids=["Beta", "ordered"])
def test_prior_draws_that_are_rounded_keep_their_weight(fn):
    particles = importance_sample(alone(fn), proposal=Prior(), num_particles=1000)
    assert float(particles.log_evidence) == pytest.approx(0, abs=1e-4)
