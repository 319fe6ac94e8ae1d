"""Mass that lies closer to the edge of a support than float32 resolves."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats
from torch.distributions import biject_to, constraints, transforms

from pyro_samplers import Langevin, MetropolisHastings, SamplingWarning, importance_sample
from pyro_samplers.proposals import Prior
from pyro_samplers.target import ModelTarget
from tests.checks import assert_mean, assert_probability
from tests.running import draws_of, run

each_kernel = pytest.mark.parametrize("kernel_class", [Langevin, MetropolisHastings])
SIGMOID, AFFINE = transforms.SigmoidTransform(), transforms.AffineTransform


def pushed(base, *steps):
    return dist.TransformedDistribution(base, list(steps))


def mixed(t, components):
    return dist.MixtureSameFamily(dist.Categorical(t([0.3, 0.7])), components)


# Each is given a maker of tensors.
SPARSE = {
    "Beta": lambda t: dist.Beta(t([0.05, 2.0]), 0.1),
    "Dirichlet": lambda t: dist.Dirichlet(t([[0.1, 0.05, 0.2]] * 2)),
    "Gamma": lambda t: dist.Gamma(t([0.01, 3.0]), 1.0),
    "Kumaraswamy": lambda t: dist.Kumaraswamy(t([0.2, 3.0]), t([0.2, 0.1])),
    "AffineBeta": lambda t: dist.AffineBeta(t([0.1, 2.0]), t(0.1), t(10.0), t(2.0)),
    "RelaxedBernoulli": lambda t: dist.RelaxedBernoulli(t(0.1), t([0.3, 0.6])),
    "logit-normal": lambda t: pushed(dist.Normal(t([0.0, 1.0]), 1.0), AFFINE(1.0, 10.0), SIGMOID),
    "flipped": lambda t: pushed(dist.Normal(t([0.0, 1.0]), 10.0), SIGMOID, AFFINE(10.0, -3.0)),
    "tanh": lambda t: pushed(
        dist.Normal(t([0.0, 1.0]), 6.0).to_event(1), transforms.TanhTransform()
    ),
    "logistic-normal": lambda t: dist.LogisticNormal(t([0.0, 1.0]), t(10.0)),
    "shifted Gamma": lambda t: pushed(dist.Gamma(t([0.1, 2.0]), 1.0), AFFINE(5.0, 1.0)),
    "mixed Betas": lambda t: mixed(t, dist.Beta(t([[0.1, 0.2], [2.0, 0.1]]), 0.1).to_event(1)),
    "mixed Gammas": lambda t: mixed(t, dist.Gamma(t([0.02, 2.0]), t([1.0, 2.0]))),
    "mixed Dirichlets": lambda t: mixed(t, dist.Dirichlet(t([[0.1, 0.05, 0.1], [0.2, 1.0, 0.1]]))),
    "LKJCholesky": lambda t: dist.LKJCholesky(3, t(0.05)),
}


def target_of(name, dtype):
    fn = SPARSE[name](lambda x: torch.tensor(x, dtype=dtype))
    return fn, ModelTarget(lambda: pyro.sample("x", fn.to_event(len(fn.batch_shape))))


@each_kernel
def test_a_share_that_may_be_all_but_one(kernel_class):
    def model():
        share = pyro.sample("share", dist.Beta(0.05, 0.05))
        pyro.sample("seen", dist.Bernoulli(0.2 + 0.6 * share), obs=torch.tensor(1.0))

    prior = stats.beta(0.05, 0.05)
    mean = (0.2 * prior.mean() + 0.6 * prior.moment(2)) / 0.5
    assert_mean(draws_of(run(kernel_class(model)), "share"), mean)


@each_kernel
def test_sparse_weights(kernel_class):
    def model():
        pyro.sample("weights", dist.Dirichlet(torch.full((4,), 0.05)))

    assert_mean(draws_of(run(kernel_class(model)), "weights"), 0.25)


def test_a_vague_gamma():
    draws = draws_of(run(Langevin(lambda: pyro.sample("x", dist.Gamma(0.001, 0.001)))), "x")
    assert_probability(draws > 1e-30, stats.gamma(0.001, scale=1000).sf(1e-30))


@pytest.mark.parametrize("name", SPARSE)
@pytest.mark.parametrize("far", [-120.0, -25.0, 25.0])
def test_far_out_float32_has_the_density_and_gradient_of_float64(name, far):
    def at(dtype):
        _, target = target_of(name, dtype)
        position = torch.ones(target.unconstrained.size, dtype=torch.float64)
        position[0] = far / 2 if name == "LKJCholesky" else far  # atanh is half a logit
        log_density = target.evaluate(position.requires_grad_()).log_density
        return log_density, *torch.autograd.grad(log_density, position)

    torch.testing.assert_close(at(torch.float32), at(torch.float64), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", SPARSE)
def test_away_from_the_edges_the_density_is_pyros_with_the_jacobian(name):
    fn, target = target_of(name, torch.float64)
    position = torch.linspace(-1.3, 0.9, target.unconstrained.size, dtype=torch.float64)
    log_density, _, values = target.evaluate(position)
    torch.testing.assert_close(target.unconstrain(values), position)
    value = values.reshape(fn.shape())
    if fn.support is constraints.corr_cholesky or "Dirichlet" in name or "logistic" in name:
        onto = biject_to(constraints.corr_cholesky if "LKJ" in name else constraints.simplex)
        log_jacobian = onto.log_abs_det_jacobian(onto.inv(value), value).sum()
    else:
        slopes = torch.autograd.functional.jacobian(lambda x: target.evaluate(x).values, position)
        log_jacobian = slopes.slogdet().logabsdet
    torch.testing.assert_close(log_density, fn.log_prob(value).sum() + log_jacobian)


@pytest.mark.parametrize("name", ["Beta", "tanh", "shifted Gamma", "mixed Betas"])
def test_prior_draws_that_round_onto_an_edge_keep_their_weight(name):
    fn = SPARSE[name](torch.tensor)

    def model():
        pyro.sample("x", fn.to_event(len(fn.batch_shape)))

    particles = importance_sample(model, proposal=Prior(), num_particles=1000)
    assert float(particles.log_evidence) == pytest.approx(0, abs=1e-4)


@each_kernel
def test_a_relaxed_coin_that_is_nearly_hard(kernel_class):
    def model():
        pyro.sample("coin", dist.RelaxedBernoulli(torch.tensor(0.1), torch.tensor(0.7)))

    assert_probability(draws_of(run(kernel_class(model)), "coin") > 0.5, 0.7)


def test_a_correlation_that_may_be_all_but_one():
    draws = draws_of(run(Langevin(lambda: pyro.sample("x", dist.LKJCholesky(2, 0.05)))), "x")
    assert_mean(draws[..., 1, 0] ** 2, 1 / (2 * 0.05 + 1))


def own_density():
    x = pyro.sample("x", dist.Uniform(0.0, 1.0))
    pyro.factor("pile", -torch.log1p(-x) - 2 * (1 - torch.log1p(-x)).log())  # no power law


def test_other_piles_at_an_edge_warn():
    with pytest.warns(SamplingWarning, match="'x' lie within rounding of an edge"):
        run(Langevin(own_density))


@pytest.mark.filterwarnings("error")
def test_a_rare_event_is_resolved():
    def model():
        chance = pyro.sample("chance", dist.Uniform(0.0, 1.0))
        pyro.sample("seen", dist.Poisson(1e9 * chance), obs=torch.tensor(3.0))

    assert_mean(draws_of(run(Langevin(model)), "chance") * 1e9, 4.0)
