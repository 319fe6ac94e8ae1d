"""The walks that a model gets for its structure: non-centred, around a circle, and into tails."""

import math
from functools import partial

import pyro
import pyro.distributions as dist
import pytest
import torch

from pyro_samplers import Gibbs, Langevin, MetropolisHastings
from pyro_samplers.kernels.chain import init, warmed_up
from pyro_samplers.kernels.sampler import build_sampler
from pyro_samplers.proposals import RandomWalk
from pyro_samplers.target import ModelTarget
from pyro_samplers.target.reparameterisations import Hierarchy
from pyro_samplers.transitions import reparameterised
from pyro_samplers.transitions.reparameterised import ScaleMove
from pyro_samplers.transitions.state import parts_of
from tests.checks import Biased, assert_mean, assert_probability
from tests.running import Y, draws_of, each_exact_kernel, mean_and_rate, run


def nested():
    spread = pyro.sample("spread", dist.HalfNormal(1.0))
    mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
    scales = pyro.sample("scales", dist.LogNormal(torch.zeros(2), spread).to_event(1))
    factor = pyro.sample("factor", dist.LKJCholesky(2))
    with pyro.plate("groups", 3):
        tril = scales[:, None] * factor
        pyro.sample("effects", dist.MultivariateNormal(mu.expand(2), scale_tril=tril))
        pyro.sample("noise", dist.StudentT(4.0, mu, spread))


def concentrated():
    a, b = (pyro.sample(name, dist.LogNormal(0.0, 1.0)) for name in "ab")
    normal, tril = dist.Normal(b, a), a * torch.eye(2)
    families = {
        "gamma": dist.Gamma(a, b),
        "inverse gamma": dist.InverseGamma(a, b),
        "beta": dist.Beta(a, b),
        "dirichlet": dist.Dirichlet(torch.stack([a, b, a])),
        "weibull": dist.Weibull(b, a),
        "von mises": dist.VonMises(b, a),
        "logit-normal": dist.TransformedDistribution(normal, [dist.transforms.SigmoidTransform()]),
        "student": dist.MultivariateStudentT(3.0, torch.zeros(2), tril),
        "affine": dist.TransformedDistribution(normal, [dist.transforms.AffineTransform(b, -a)]),
        "asymmetric": dist.AsymmetricLaplace(b, a, 0.5),
        "low rank": dist.LowRankMultivariateNormal(torch.zeros(2), tril[:, :1], a.expand(2)),
        "mixed": dist.MixtureSameFamily(dist.Categorical(torch.ones(2)), normal.expand([2])),
        "correlations": dist.LKJCholesky(3, a),
    }
    with pyro.plate("groups", 2):
        for name, fn in families.items():
            pyro.sample(name, fn)


def hierarchy_of(model, *args, sites=None):
    target = ModelTarget(model, args)
    position = target.draw_start()
    return Hierarchy(target, sites or tuple(target.unconstrained.shapes), position), position


def test_it_finds_which_sites_set_scales():
    hierarchy, _ = hierarchy_of(nested)
    assert hierarchy.scaled == {"scales", "effects", "noise"}
    assert hierarchy.walked == ["factor", "scales", "spread"]
    assert hierarchy_of(nested, sites=("noise", "spread"))[0].scaled == {"noise"}
    assert not hierarchy_of(nested, sites=("noise", "mu"))[0].walked
    assert not hierarchy_of(mean_and_rate, Y)[0].walked


def test_concentrations_count_as_scales():
    hierarchy, _ = hierarchy_of(concentrated)
    assert len(hierarchy.scaled) == 13
    assert hierarchy.walked == ["a", "b"]


@pytest.mark.parametrize("model", [nested, concentrated])
def test_the_way_back_is_exact_in_a_float32_model(model):
    hierarchy, position = hierarchy_of(model)
    standard, _ = hierarchy.inverse(position)
    assert not torch.allclose(standard, position)
    torch.testing.assert_close(hierarchy.forward(standard)[0], position, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("model", [nested, concentrated])
def test_the_volume_is_the_jacobians(model):
    torch.set_default_dtype(torch.float64)
    hierarchy, position = hierarchy_of(model)
    standard, log_det = hierarchy.inverse(position)
    jacobian = torch.autograd.functional.jacobian(lambda z: hierarchy.forward(z)[0], standard)
    torch.testing.assert_close(jacobian.slogdet()[1], log_det.sum())
    torch.testing.assert_close(hierarchy.forward(standard)[1], log_det)


def batched_factor():
    tril = pyro.sample("scale", dist.HalfNormal(1.0)) * torch.eye(8)[None]
    with pyro.plate("groups", 300):
        pyro.sample("x", dist.MultivariateNormal(torch.zeros(8), scale_tril=tril))


@pytest.mark.parametrize("model", [concentrated, batched_factor])
def test_the_walks_compile(model):
    assert build_sampler(MetropolisHastings(model), (), {}).plan.backend == "native"


def correlated_funnel():
    v = pyro.sample("v", dist.Normal(0.0, 3.0))
    covariance = v.exp() * (torch.eye(4) + 1)
    pyro.sample("x", dist.MultivariateNormal(torch.ones(4), covariance))


def assert_reaches_the_neck():
    mcmc = run(MetropolisHastings(correlated_funnel), draws=2000, warmup=1000)
    assert_probability(draws_of(mcmc, "v") < -3.0, (1 - math.erf(0.5**0.5)) / 2)


def test_it_reaches_the_neck():
    assert_reaches_the_neck()


@pytest.mark.filterwarnings("ignore::pyro_samplers.SamplingWarning")
def test_without_the_volume_it_is_biased(monkeypatch):
    right = reparameterised._pulled_back

    def wrong(state, z, log_det, *pullback):
        return right(state, z, 0.9 * log_det, *pullback)

    monkeypatch.setattr(reparameterised, "_pulled_back", wrong)
    with pytest.raises(Biased):
        assert_reaches_the_neck()


def gamma_funnel():
    shape = pyro.sample("shape", dist.LogNormal(4.0, 2.0))
    rate = pyro.sample("rate", dist.LogNormal(shape.log(), 0.05))
    pyro.sample("x", dist.Gamma(shape, rate).expand([30]).to_event(1))


def beta_funnel():
    shape = pyro.sample("shape", dist.LogNormal(4.0, 2.0))
    pyro.sample("x", dist.Beta(shape, 2 * shape).expand([30]).to_event(1))


@pytest.mark.parametrize("model", [gamma_funnel, beta_funnel])
def test_it_reaches_high_concentrations(model):
    kernel = MetropolisHastings(model, thinning=50)
    shape = draws_of(run(kernel, draws=2000, warmup=1000), "shape")
    assert kernel.backend == "native"
    assert_probability(shape.log() > 6.0, (1 - math.erf(0.5**0.5)) / 2)


def test_a_failed_factorisation_is_a_rejection():
    def model():
        r = pyro.sample("r", dist.Normal(0.0, 1.0))
        pyro.sample("x", dist.MultivariateNormal(torch.zeros(2), r + (1 - r) * torch.eye(2)))

    mcmc = run(MetropolisHastings(model, backend="torch", thinning=4), draws=30, warmup=0)
    assert (draws_of(mcmc, "r").abs() < 1).all()


@each_exact_kernel
def test_an_angle_crosses_the_cut_opposite_its_prior(kernel_class):
    def model():
        angle = pyro.sample("angle", dist.VonMises(0.0, 0.5))
        pyro.sample("seen", dist.VonMises(angle, 30.0), obs=torch.tensor(3.0))

    angles = draws_of(run(kernel_class(model)), "angle")
    grid = torch.linspace(-math.pi, math.pi, 20_000)
    mass = (0.5 * grid.cos() + 30 * (grid - 3).cos()).softmax(0)
    assert_probability(angles < 0, float(mass[grid < 0].sum()))
    assert_mean(angles.sin(), mass @ grid.sin())


def test_a_phase_on_an_interval_of_one_turn_crosses_its_bounds():
    def model():
        phase = pyro.sample("phase", dist.Uniform(0.0, math.tau))
        pyro.sample("seen", dist.VonMises(phase, 30.0), obs=torch.tensor(0.0))

    assert_probability(draws_of(run(Langevin(model)), "phase") < math.pi, 0.5)


def funnel(with_switch=False):
    v = pyro.sample("v", dist.Normal(0.0, 3.0))
    shift = pyro.sample("switch", dist.Bernoulli(0.3)) if with_switch else 0.0
    pyro.sample("x", dist.Normal(torch.zeros(30), (v / 2).exp()).to_event(1))
    pyro.sample("other", dist.Normal(shift, 1.0))


@pytest.mark.parametrize("kernel_class, with_switch", [(Langevin, False), (Gibbs, True)])
def test_langevin_crosses_a_funnel_without_thinning(kernel_class, with_switch):
    """Its own steps would take hundreds of transitions, which the check's least ESS refuses."""
    mcmc = run(kernel_class(funnel, thinning=1), with_switch, draws=2000)
    assert_mean(draws_of(mcmc, "v"), 0.0, least_ess=300)
    assert_mean(draws_of(mcmc, "other"), 0.3 * with_switch)


def test_many_groups_that_share_a_large_factor_still_compile():
    def model():
        tril = pyro.sample("scale", dist.HalfNormal(1.0)) * torch.ones(8, 8).tril()
        with pyro.plate("groups", 300):
            pyro.sample("effects", dist.MultivariateNormal(torch.zeros(8), scale_tril=tril))

    kernel = Langevin(model)
    run(kernel, draws=2, warmup=0)
    assert kernel.backend == "native"


def tails_of_each_kind():
    pyro.sample("a_count", dist.Poisson(2.0))
    pyro.sample("b_heavy", dist.StudentT(torch.tensor([1.0, 2.0]), 50.0, 0.1).to_event(1))
    pyro.sample("c_exponential", dist.HalfCauchy(1.0))  # as its logarithm is what moves
    pyro.sample("d_light", dist.Normal(0.0, 10.0))


def stretched_columns(kernel):
    sampler = build_sampler(kernel, (), {})
    moves = parts_of(warmed_up(sampler, init(sampler, None, 1000)).transition, ScaleMove)
    return [column for move in moves for column in move.is_heavy.nonzero()[:, 0].tolist()]


def test_only_polynomial_tails_are_stretched():
    assert stretched_columns(MetropolisHastings(tails_of_each_kind)) == [1, 2]
    assert not stretched_columns(MetropolisHastings(partial(mean_and_rate, Y)))


def test_a_scale_that_may_be_near_zero_is_not_stretched():
    def model():
        scale = pyro.sample("scale", dist.HalfNormal(1.0))
        noise = dist.Normal(0.0, (scale**2 + 0.25).sqrt()).expand([30]).to_event(1)
        pyro.sample("y", noise, obs=torch.full((30,), 0.7))

    assert not any(stretched_columns(MetropolisHastings(model)) for _ in range(30))


def test_a_proposal_of_the_users_is_left_as_it_is():
    assert not stretched_columns(MetropolisHastings(tails_of_each_kind, proposal=RandomWalk()))


def shared_tail():
    tril = torch.linalg.cholesky(0.7 + 0.3 * torch.eye(4))
    pyro.sample("x", dist.MultivariateStudentT(1.0, torch.zeros(4), tril))


def separate_tails():
    pyro.sample("x", dist.Cauchy(torch.zeros(4), 1.0).to_event(1))


@pytest.mark.parametrize("model", [shared_tail, separate_tails])
def test_far_tails_are_visited_often(model):
    """Without stretches the visits are few and long, which the least ESS refuses."""
    mcmc = run(MetropolisHastings(model, thinning=50), draws=10_000, warmup=1000, num_chains=2)
    is_far = draws_of(mcmc, "x").abs() > 100
    assert_mean(is_far, 2 / math.pi * math.atan(1 / 100), least_ess=14_000)


def test_a_checkpoint_keeps_the_stretches(tmp_path):
    def draws(*counts, **options):
        for count in counts:
            torch.manual_seed(0)
            mcmc = run(Langevin(separate_tails), draws=count, warmup=1000, **options)
        assert mcmc.diagnostics()["step size"]
        return draws_of(mcmc, "x")

    assert draws(10, 20, checkpoint=tmp_path / "run.pt").equal(draws(20))
