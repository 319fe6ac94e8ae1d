"""Sites that are marked for enumeration are summed out, and drawn for each draw."""

import itertools
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import config_enumerate
from pyro.ops.indexing import Vindex

from pyro_samplers import (
    NUTS,
    SIR,
    Gibbs,
    Langevin,
    MetropolisHastings,
    PlainLangevin,
    SamplingWarning,
    Tempered,
    proposals,
    to_arviz,
)
from pyro_samplers.chains.backend import Backend
from pyro_samplers.kernels.plan import Plan, Posterior
from pyro_samplers.target import ModelTarget, SumsOut
from tests.checks import assert_mean, assert_moments, assert_probability
from tests.driver.splitting import assert_same_run
from tests.running import draws_of, each_backend, each_driver, run

T = torch.tensor
Y = T([0.3, -1.1, 2.2, 0.9, 1.7, -0.4, 0.1])
MOVES = T([[0.8, 0.2], [0.3, 0.7]])


def shift():
    return pyro.sample("shift", dist.Normal(1.0, 1.0))


def chain(y=Y):
    means, z = shift() * T([0.0, 1.0]), 0
    for t in pyro.markov(range(len(y))):
        z = pyro.sample(f"z{t}", dist.Categorical(MOVES[z]))
        pyro.sample(f"y{t}", dist.Normal(means[z], 0.8), obs=y[t])


def mixture(y=Y[:3]):
    b = shift()
    with pyro.plate("rows", len(y)):
        z = pyro.sample("z", dist.Bernoulli(0.3))
        pyro.sample("y", dist.Normal(b * z, 1.0), obs=y)


def second_order():
    b, old, z = shift(), 0, 0
    for t in pyro.markov(range(6), history=2):
        old, z = z, pyro.sample(f"z{t}", dist.Bernoulli(logits=b * old - z + Y[t]))
        pyro.sample(f"y{t}", dist.Normal(z * t / 3, 1.0), obs=Y[t])


def ragged_sequences():
    b, z, y = shift(), 0, Y[:6].reshape(3, 2)
    regime = pyro.sample("regime", dist.Bernoulli(0.4))
    with pyro.plate("sequences", 2):
        for t in pyro.markov(range(3)):
            with poutine.mask(mask=t < T([3, 2])):
                z = pyro.sample(f"z{t}", dist.Categorical(Vindex(MOVES)[z, :]))
                pyro.sample(f"y{t}", dist.Normal(b * z + regime, 1.0), obs=y[t])


def factorial():
    b, w, x = shift(), 0, 0
    for t in pyro.markov(range(3)):
        w = pyro.sample(f"w{t}", dist.Categorical(MOVES[w]))
        x = pyro.sample(f"x{t}", dist.Categorical(MOVES.flip(1)[x]))
        pyro.factor(f"y{t}", -((b * w + x - Y[t]) ** 2))


def nested_plates():
    b = shift()
    with pyro.plate("groups", 2):
        kind = pyro.sample("kind", dist.OneHotCategorical(T([0.2, 0.3, 0.5])))
        with pyro.plate("rows", 2), poutine.scale(scale=0.7):
            z = pyro.sample("z", dist.Bernoulli(kind @ T([0.1, 0.5, 0.8])))
            noise = dist.Normal((b * z)[..., None], T([1.0, 2.0])).to_event(1)
            pyro.sample("y", noise, obs=Y[:4].reshape(2, 2, 1).expand(2, 2, 2))


def tree():
    b = shift()

    @pyro.markov
    def grow(name, parent):
        z = pyro.sample(name, dist.Categorical(MOVES[parent]))
        pyro.sample(f"y{name}", dist.Normal(b * z, 1.0), obs=Y[int(name[1:] or "1", 3) % 7])
        for side in "12" if len(name) < 3 else "":
            grow(name + side, z)

    grow("z", 0)


def impossible_states():
    b, z = shift(), 0
    for t in pyro.markov(range(4)):
        z = pyro.sample(f"z{t}", dist.Categorical(logits=T([[0.0, 0.0], [-math.inf, 0.0]])[z]))
        pyro.sample(f"y{t}", dist.Uniform(-2.0, 1 + z * b.exp() * 9), obs=Y[t])


def writes_in_place():
    means, z = shift() * T([0.0, 1.0]), 0
    for t in pyro.markov(range(6)):
        z = pyro.sample(f"z{t}", dist.Categorical(MOVES[z]))
        mean = 2 * means[z]
        if t > 3:
            mean += 1
        pyro.sample(f"y{t}", dist.Normal(mean, 1.0), obs=Y[t])


def many_states():
    b, z = shift(), 0
    for t in pyro.markov(range(3)):
        z = pyro.sample(f"z{t}", dist.Categorical(logits=-(T(range(9)) - T(z)[..., None]).abs()))
        pyro.sample(f"y{t}", dist.Normal(b * z / 4, 1.0), obs=Y[t])


def counts():
    b = shift()
    n = pyro.sample("n", dist.Binomial(3, 0.5).mask(False))
    with pyro.plate("rows", 2):
        k = pyro.sample("k", dist.Binomial(4, logits=b - n))
        pyro.sample("y", dist.Binomial(k, 0.6), obs=T([1.0, 3.0]))


def joint_by_listing(model, b):
    """Every combination of discrete values, as rows of draws, and its log density."""
    target = ModelTarget(model, allow_discrete=True)
    spans = target.unconstrained.spans
    ranges = [
        range(target.discrete[name].size) if name in target.discrete else [b]
        for name, span in spans.items()
        for _ in range(span.start, span.stop)
    ]
    found = [target.evaluate(T(x).double()) for x in itertools.product(*ranges)]
    return torch.stack([x.values for x in found]), torch.stack([x.log_density for x in found])


MODELS = [chain, mixture, second_order, ragged_sequences, factorial, nested_plates, tree, counts]


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("model", [*MODELS, impossible_states, writes_in_place, many_states])
def test_the_sum_and_the_conditional_are_those_of_a_full_list(model):
    posterior = Posterior.of(config_enumerate(model), (), {}, sums_out=SumsOut.MARKED)
    target, count = posterior.target, 20_000
    assert (target.enumeration_fault, list(target.unconstrained.shapes)) == ("", ["shift"])
    plan = Plan.of(posterior, Backend.first("native", target), needs_gradient=True)
    rows, log_joint = joint_by_listing(model, 0.75)
    state = plan.density(T([0.75]).double())
    assert float(state.log_density) == pytest.approx(float(log_joint.logsumexp(0)), abs=1e-4)
    assert not plan.compiled.gradient_fault(state)
    draws = plan.completed(np.full((count, 1), 0.75))
    for row, chance in zip(rows.numpy(), log_joint.softmax(0).tolist(), strict=True):
        hits = (draws == row).all(1).sum()
        assert abs(hits - count * chance) <= 5 * math.sqrt(count * chance) + 3 * (chance > 0)


def exact_mixture():
    """The moments of the shift, and the chance of each label."""
    b = torch.linspace(-6, 8, 2001).double()[:, None]
    parts = [w * dist.Normal(b * z, 1.0).log_prob(Y[:3]).exp() for z, w in enumerate([0.7, 0.3])]
    weights = (dist.Normal(1.0, 1.0).log_prob(b) + sum(parts).log().sum(1, True)).softmax(0)
    mean = (weights * b).sum()
    return mean, (weights * (b - mean) ** 2).sum().sqrt(), (weights * parts[1] / sum(parts)).sum(0)


def assert_mixture(mcmc, way="summed out"):
    mean, sd, chances = exact_mixture()
    assert mcmc._diagnostics[0].get("enumeration") == way
    assert_moments(draws_of(mcmc, "shift"), mean, sd)
    assert_mean(draws_of(mcmc, "z"), chances)


MARKED = config_enumerate(mixture)


@each_driver
@pytest.mark.parametrize(
    "make", [Langevin, NUTS, MetropolisHastings, SIR, Gibbs, lambda x: Tempered(Langevin(x))]
)
def test_each_kernel_sums_out_and_returns_the_sites(make, driver):
    mcmc = run(make(MARKED), driver=driver)
    assert_mixture(mcmc)
    assert to_arviz(mcmc)["posterior"]["z"].shape == (1, 4000, 3)


@pytest.mark.parametrize("options", [{}, {"num_chains": 4, "vectorize": True}])
def test_on_the_torch_back_end(options):
    kernel = Langevin(MARKED, backend="torch", thinning=1)
    assert_mixture(run(kernel, draws=400 if options else 1200, warmup=100, **options))


def test_a_model_that_also_branches_stays_native():
    @config_enumerate
    def model():
        b = shift()
        with pyro.plate("rows", 3):
            z = pyro.sample("z", dist.Bernoulli(0.3))
            pyro.sample("y", dist.Normal(z * (b.abs() if b > 0 else -b.abs()), 1.0), obs=Y[:3])

    kernel = Langevin(model)
    assert_mixture(run(kernel))
    assert kernel.backend == "native"


def test_a_kernel_that_moves_no_discrete_site_takes_marked_ones():
    assert draws_of(run(PlainLangevin(MARKED), draws=500), "z").shape == (1, 500, 3)


def draw_shift(sites):
    precision = 1 + sites["z"].sum()
    return dist.Normal((1 + sites["z"] @ Y[:3]) / precision, precision.rsqrt()).sample()


@pytest.mark.parametrize(
    "kernel",
    [
        Gibbs(MARKED, blocks={"z": proposals.Enumerate()}),
        Gibbs(MARKED, blocks={"shift": draw_shift}),
        MetropolisHastings(MARKED, proposal=proposals.Blocks({"z": proposals.Enumerate()})),
    ],
)
def test_blocks_and_proposals_still_see_marked_sites(kernel):
    assert_mixture(run(kernel), way=None)


def adds_up_a_plate():
    with pyro.plate("rows", 2):
        z = pyro.sample("z", dist.Bernoulli(0.5))
    pyro.sample("y", dist.Bernoulli(0.1 + 0.4 * z.sum(-1)), obs=T(1.0))
    return 0.7


def branches():
    z = pyro.sample("z", dist.Bernoulli(0.5))
    pyro.sample("y", dist.Bernoulli(0.7 if z else 0.3), obs=T(1.0))
    return 0.7


def has_a_latent_child():
    z = pyro.sample("z", dist.Bernoulli(0.7))
    pyro.sample("x", dist.Normal(0.0, torch.where(z > 0, 1.0, 1e-6)))
    return 0.7


def has_a_range_that_varies():
    z = pyro.sample("z", dist.Bernoulli(0.7))
    pyro.sample("k", dist.Binomial(1 + 3 * z, 0.5))
    return 0.7


def ties_too_many():
    z = [pyro.sample("z" + "_" * i, dist.Bernoulli(0.7)) for i in range(30)]
    pyro.factor("flat", 0 * sum(z))
    return 0.7


def looks_past_its_history():
    z = [pyro.sample(name, dist.Bernoulli(0.5)) for name in pyro.markov("zab")]
    pyro.sample("y", dist.Bernoulli(0.3 + 0.4 * z[0]), obs=T(1.0))
    return 0.7


@pytest.mark.filterwarnings("ignore:trying to observe")
@pytest.mark.parametrize(
    "model",
    [
        adds_up_a_plate,
        branches,
        has_a_latent_child,
        looks_past_its_history,
        has_a_range_that_varies,
        ties_too_many,
    ],
)
def test_a_model_that_enumeration_would_get_wrong_is_sampled(model):
    mcmc = run(Langevin(config_enumerate(model)), draws=600, warmup=100)
    assert mcmc._diagnostics[0]["enumeration"].startswith("sampled: ")
    assert_probability(draws_of(mcmc, "z").reshape(1, 600, -1)[..., 0], model())


def regime(y):
    """No label can change without the regime, nor the regime without the labels."""
    high = pyro.sample("high", dist.Bernoulli(0.7))
    with pyro.plate("rows", len(y)):
        z = pyro.sample("z", dist.Bernoulli(0.01 + 0.98 * high))
        pyro.sample("y", dist.Normal(2 * z - 1, 1.0), obs=y)


@pytest.mark.parametrize("kernel_class", [Langevin, NUTS])
def test_unmarked_sites_that_are_tied_are_summed_out(kernel_class):
    assert_probability(draws_of(run(kernel_class(regime), torch.zeros(50)), "high"), 0.7)
    assert_mixture(run(kernel_class(mixture)), way=None)


def test_a_sum_that_is_wrong_only_far_from_the_start_is_not_kept():
    def model():
        x = pyro.sample("x", dist.Normal(20.0, 1.0))
        a = pyro.sample("a", dist.Bernoulli(0.5))
        b = pyro.sample("b", dist.Bernoulli(0.25 + a / 2))
        pyro.factor("far", torch.where(x > 10, b.sum() * math.log(3), 0.0))

    assert_probability(draws_of(run(Langevin(model)), "b"), 0.75)
    with pytest.raises(RuntimeError, match="does not broadcast over 'a', 'b'"):
        run(Langevin(model), draws=10, driver=pyro.infer.MCMC)


def test_beside_a_count_that_is_sampled():
    @config_enumerate
    def model():
        n = pyro.sample("n", dist.Poisson(2.0))
        pyro.sample("z", dist.Bernoulli(0.5**n))

    mcmc = run(Langevin(model))
    assert sorted(mcmc.get_samples()) == ["n", "z"]
    assert_mean(draws_of(mcmc, "z") * draws_of(mcmc, "n"), math.exp(-1))


@each_backend
def test_draws_do_not_depend_on_how_a_run_is_split(backend, tmp_path):
    def seeded(draws, **options):
        pyro.set_rng_seed(0)
        kernel = Langevin(MARKED, backend=backend, thinning=1)
        return run(kernel, draws=draws, warmup=20, num_chains=2, **options)

    whole = seeded(30)
    seeded(7, checkpoint=tmp_path / "run.pt")
    assert_same_run(seeded(30, checkpoint=tmp_path / "run.pt"), whole)
    with ThreadPoolExecutor(1) as pool:
        assert_same_run(seeded(30, executor=pool), whole)


@each_driver
@pytest.mark.parametrize("start", [{}, {"z": torch.ones(3)}])
def test_starts_hooks_and_saved_sites(driver, start):
    seen = set()
    options = {"initial_params": {"shift": T(0.5)} | start, "save_params": ["z"]}
    options["hook_fn"] = lambda kernel, params, *_: seen.add(tuple(params))
    mcmc = run(Langevin(MARKED), draws=30, warmup=20, driver=driver, **options)
    assert (list(mcmc.get_samples()), seen) == (["z"], {("shift", "z")})


def test_a_long_chain_takes_few_operators():
    def operators(steps):
        posterior = Posterior.of(
            config_enumerate(chain), [torch.randn(steps)], {}, sums_out=SumsOut.MARKED
        )
        return Plan.of(posterior, Backend.first("native", posterior.target), True).density.operators

    assert operators(256) < 3 * operators(16)


def test_labels_that_switch_are_reported():
    @config_enumerate
    def model(y):
        means = pyro.sample("means", dist.Normal(torch.zeros(2), 5.0).to_event(1))
        with pyro.plate("rows", len(y)):
            z = pyro.sample("z", dist.Categorical(torch.ones(2)))
            pyro.sample("y", dist.Normal(means[z], 0.5), obs=y)

    y = torch.cat([Y - 5, Y + 5])
    starts = {"means": T([[-5.0, 5.0], [5.0, -5.0]])}
    with pytest.warns(SamplingWarning, match="swapped labels|mode"):
        run(Langevin(model), y, draws=500, num_chains=2, initial_params=starts)
