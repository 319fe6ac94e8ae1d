"""Every built-in proposal samples a known posterior, and its options mean what they say."""

import math

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import autoguide

from pyro_samplers import SIR, MetropolisHastings, SamplingWarning
from pyro_samplers.proposals import (
    Blocks,
    CrankNicolson,
    Fitted,
    Guide,
    Independent,
    Mixture,
    Prior,
    RandomWalk,
)
from tests.checks import assert_moments, assert_posterior, assert_probability
from tests.running import (
    MEAN_AND_RATE,
    NESTED_UNIFORMS,
    Y,
    draws_of,
    each_backend,
    each_driver,
    each_gradient_free_kernel,
    mean_and_rate,
    nested_uniforms,
    run,
    standard_normal,
)

WIDE = {"mu": dist.Normal(1.0, 1.5), "rate": dist.Exponential(0.5)}


def hand_written_guide(y):
    mu = pyro.sample("mu", dist.Normal(pyro.param("loc", y.mean()), 1.0))
    pyro.sample("rate", dist.LogNormal(0.2 * mu, 1.0))


def guide_list():
    guide = autoguide.AutoGuideList(mean_and_rate)
    for name, kind in ("mu", autoguide.AutoNormal), ("rate", autoguide.AutoDiagonalNormal):
        guide.append(kind(pyro.poutine.block(mean_and_rate, expose=[name]), init_scale=1.5))
    return guide


LOCAL = {
    "learned walk": lambda: RandomWalk(),
    "learned Student walk": lambda: RandomWalk(df=3),
    "fixed walk": lambda: RandomWalk(0.8),
    "fixed Student walk": lambda: RandomWalk(0.5, df=2),
    "walk by site": lambda: RandomWalk({"mu": 0.7, "rate": 1.0}),
    "walk by covariance": lambda: RandomWalk(covariance=[[0.5, 0.2], [0.2, 0.8]]),
    "Crank-Nicolson": lambda: CrankNicolson(),
    "Crank-Nicolson with df": lambda: CrankNicolson(df=4),
    "weighted mixture": lambda: Mixture([RandomWalk(0.5), WIDE, Prior()], weights=[3, 1, 1]),
    "blocks": lambda: Blocks({"mu": RandomWalk(1.0), "rate": dist.Exponential(0.5)}),
    "blocks and the default": lambda: Blocks({"rate": RandomWalk()}),
    "mixed blocks": lambda: Mixture([Blocks({("mu",): Prior()}, rest=CrankNicolson()), Fitted()]),
}
INDEPENDENT = {
    "fitted": lambda: Fitted(),
    "fitted with df": lambda: Fitted(df=4),
    "dict": lambda: WIDE,
    "joint": lambda: dist.MultivariateNormal(torch.ones(2), 6 * torch.eye(2)),
    "unconstrained": lambda: Independent(dist.StudentT(4.0, 0.5, 1.0), unconstrained=True),
    "prior": lambda: Prior(),
    "guide": lambda: Guide(hand_written_guide),
    "AutoNormal": lambda: autoguide.AutoNormal(mean_and_rate, init_scale=1.5),
    "AutoMultivariateNormal": lambda: autoguide.AutoMultivariateNormal(
        mean_and_rate, init_scale=1.5
    ),
    "messenger": lambda: autoguide.AutoNormalMessenger(mean_and_rate, init_scale=1.5),
    "AutoGuideList": guide_list,
    "independent mixture": lambda: Mixture([Prior(), WIDE]),
    "independent blocks": lambda: Blocks({"mu": Prior()}),
}
CASES = [
    pytest.param(kernel_class, build, id=f"{kernel_class.__name__}-{name}")
    for kernel_class, builds in [(MetropolisHastings, LOCAL | INDEPENDENT), (SIR, INDEPENDENT)]
    for name, build in builds.items()
]


@pytest.mark.parametrize(("kernel_class", "build"), CASES)
def test_native_posterior(kernel_class, build):
    kernel = kernel_class(mean_and_rate, proposal=build(), backend="native")
    assert_posterior(run(kernel, Y), MEAN_AND_RATE)


@pytest.mark.parametrize(("kernel_class", "build"), CASES)
def test_torch_back_end_moves_every_site(kernel_class, build):
    thinning = 1 if kernel_class is SIR else 4  # as many evaluations for each
    kernel = kernel_class(mean_and_rate, proposal=build(), backend="torch", thinning=thinning)
    for draws in run(kernel, Y, draws=30, warmup=0).get_samples().values():
        assert draws.isfinite().all() and len(draws.unique()) > 1


@each_gradient_free_kernel
@pytest.mark.parametrize(
    "proposal",
    [Prior(), dist.Uniform(0.0, 1.0), Blocks({"a": Prior(), "b": Prior()})],
    ids=["prior", "uniform", "blocks"],
)
def test_own_scale_with_a_support_that_moves(kernel_class, proposal):
    assert_posterior(run(kernel_class(nested_uniforms, proposal=proposal)), NESTED_UNIFORMS)


@each_gradient_free_kernel
@pytest.mark.parametrize("kind", ["distributions", "prior", "AutoNormal", "AutoLowRank"])
def test_simplex_and_plated_sites(kernel_class, kind):
    def model():
        shares = pyro.sample("shares", dist.Dirichlet(torch.ones(3)))
        pyro.sample("counts", dist.Multinomial(3, shares), obs=torch.tensor([0.0, 1.0, 2.0]))
        with pyro.plate("groups", 2):
            pyro.sample("x", dist.Normal(0.0, 1.0))

    proposal = {
        "distributions": {"shares": dist.Dirichlet(torch.ones(3)), "x": dist.Cauchy(0.0, 1.0)},
        "prior": Prior(),
        "AutoNormal": autoguide.AutoNormal(model, init_scale=1.8),
        "AutoLowRank": autoguide.AutoLowRankMultivariateNormal(model, init_scale=1.8, rank=1),
    }[kind]
    mean = torch.tensor([1.0, 2.0, 3.0]) / 6
    answer = {"shares": (mean, (mean * (1 - mean) / 7).sqrt()), "x": (0.0, 1.0)}
    assert_posterior(run(kernel_class(model, proposal=proposal, backend="native")), answer)


@each_gradient_free_kernel
@pytest.mark.parametrize("proposal", [Prior(), dist.LKJCholesky(4, 1.0)], ids=["prior", "flatter"])
def test_lkj_proposal_follows_its_own_density(kernel_class, proposal):
    def model():
        pyro.sample("factor", dist.LKJCholesky(4, 2.0))

    factor = draws_of(run(kernel_class(model, proposal=proposal, backend="native")), "factor")
    rows, columns = torch.tril_indices(4, 4, -1)
    assert_moments((factor @ factor.mT)[..., rows, columns], 0.0, math.sqrt(1 / 7))


def test_sir_with_local_moves():
    kernel = SIR(mean_and_rate, proposal=Prior(), num_candidates=2, local_moves=3)
    assert_posterior(run(kernel, Y), MEAN_AND_RATE)


def test_sir_reports_the_ess_of_its_weights():
    def weight_ess(scale):
        kernel = SIR(standard_normal, proposal=dist.Normal(0.0, scale), num_candidates=9)
        return run(kernel, draws=200, warmup=0).diagnostics()["weight ESS"]["chain 0"]

    assert weight_ess(1.0) == pytest.approx(10)
    assert 1 < weight_ess(10.0) < 3


def steps_on_a_flat_density(proposal):
    kernel = MetropolisHastings(potential_fn=lambda z: 0 * z["a"], proposal=proposal, thinning=1)
    mcmc = run(kernel, warmup=0, initial_params={"b": torch.zeros(2), "a": torch.tensor(0.0)})
    return torch.cat([draws_of(mcmc, "a")[..., None], draws_of(mcmc, "b")], -1).diff(dim=1)


@pytest.mark.filterwarnings("ignore::pyro_samplers.SamplingWarning")
class TestWalkTakesTheStepsAskedFor:
    def test_scales_by_site(self):
        steps = steps_on_a_flat_density(RandomWalk({"b": [2.0, 3.0], "a": 0.5}))
        assert_moments(steps, 0.0, [0.5, 2.0, 3.0])

    def test_covariance(self):
        covariance = np.array([[1.0, 0.0, -1.5], [0.0, 1.0, 0.0], [-1.5, 0.0, 4.0]])
        steps = steps_on_a_flat_density(RandomWalk(covariance=covariance))
        assert_moments(steps, 0.0, [1.0, 1.0, 2.0])
        assert_moments(steps[..., 0] + steps[..., 2], 0.0, math.sqrt(2))

    def test_student_tails(self):
        steps = steps_on_a_flat_density(RandomWalk(2.0, df=1))
        assert_probability(steps[..., 0].abs() > 2, 0.5)

    def test_mixture_weights(self):
        steps = steps_on_a_flat_density(Mixture([RandomWalk(1e-4), RandomWalk(1.0)], [1, 4]))
        assert_probability(steps.norm(dim=-1) < 1e-2, 0.2)


def test_learned_walk_follows_its_target_acceptance():
    def acceptance(target):
        kernel = MetropolisHastings(standard_normal, proposal=RandomWalk(target_accept_prob=target))
        return run(kernel, draws=500).diagnostics()["acceptance rate"]["chain 0"]

    assert acceptance(0.15) < 0.45 < acceptance(0.8)


class TestProposalThatMissesPartOfThePosterior:
    @each_gradient_free_kernel
    @each_driver
    @pytest.mark.parametrize("start", [-1.0, 1.0])
    def test_warns(self, kernel_class, driver, start):
        kernel = kernel_class(standard_normal, proposal=dist.HalfNormal(2.0), thinning=3)
        with pytest.warns(SamplingWarning, match="proposal for 'x' has zero density"):
            run(
                kernel,
                draws=200,
                warmup=0,
                driver=driver,
                initial_params={"x": torch.tensor(start)},
            )

    @each_backend
    def test_warning_names_only_the_block(self, backend):
        proposal = Blocks({"rate": Mixture([dist.Uniform(0.0, 1.0), dist.Uniform(0.5, 2.0)])})
        kernel = MetropolisHastings(mean_and_rate, proposal=proposal, backend=backend, thinning=1)
        start = {"mu": 1.5, "rate": 0.0}
        with pytest.warns(SamplingWarning, match="proposal for 'rate' has zero density"):
            run(kernel, Y, draws=100, warmup=0, initial_params=start)

    @pytest.mark.filterwarnings("error::pyro_samplers.SamplingWarning")
    @pytest.mark.parametrize(
        "kernel",
        [
            MetropolisHastings(standard_normal, proposal=dist.Uniform(-6.0, 6.0)),
            MetropolisHastings(standard_normal, proposal=Mixture([dist.HalfNormal(2.0), Fitted()])),
            SIR(standard_normal, proposal=dist.HalfNormal(2.0), local_moves=1),
        ],
        ids=["negligible gap", "mixture", "local moves"],
    )
    def test_is_right_and_quiet_where_the_gap_does_no_harm(self, kernel):
        assert_posterior(run(kernel), {"x": (0.0, 1.0)})
