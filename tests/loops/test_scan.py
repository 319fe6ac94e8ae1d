import math
from functools import partial

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import SVI, Predictive, Trace_ELBO
from pyro.infer.autoguide import AutoNormal
from pyro.infer.reparam import LocScaleReparam
from torch.testing import assert_close

import pyro_samplers
from pyro_samplers import Langevin, ModelError, ancestral_sample, scan, to_arviz
from pyro_samplers.chains.evaluation import Evaluator
from pyro_samplers.compiler.code import LONG_LOOP
from pyro_samplers.compiler.control import scans
from pyro_samplers.compiler.trace import recorder
from tests.checks import assert_moments
from tests.loops import models
from tests.loops.models import in_torch, natively, unrolled
from tests.running import draws_of, run

MODELS = [
    models.smoothing,
    models.coupled,
    partial(models.coupled, reverse=True),
    models.indexing,
    models.latent_rows,
    models.rebinding,
    models.nested,
    models.with_gaps,
]


@pytest.fixture(autouse=True)
def in_float64():
    torch.set_default_dtype(torch.float64)


def unrolled_state(model, y, target, position):
    """The Python loop's log density and gradient, in the layout of the scan's target."""
    evaluator, twin = in_torch(model, unrolled, y)
    position = position.clone().requires_grad_()
    stacked = target.unconstrained.unpack(position)
    rows = {f"{name}@{t}": x[t] for name, x in stacked.items() if x.dim() for t in range(len(x))}
    log_density = evaluator.target.evaluate(twin.unconstrained.pack(stacked | rows)).log_density
    return log_density.detach(), torch.autograd.grad(log_density, position)[0]


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("length", [1, 2, 11])
def test_density_and_gradient_are_the_unrolled_loops(model, length):
    y = torch.randn(length)
    native, target = natively(model, scan, y)
    position = target.draw_start()
    expected = unrolled_state(model, y, target, position)
    for density in native, Evaluator(target, with_gradient=True):
        state = density(position)
        assert_close((state.log_density, state.gradient), expected)


@pytest.mark.parametrize("model", MODELS)
def test_torch_makes_the_passes_of_a_long_scan_all_at_once(model, monkeypatch):
    if model is models.indexing and torch.__version__ < "2.7":
        pytest.skip("this torch cannot index by a batched scalar, so the scan is a loop")
    y, found = torch.randn(LONG_LOOP + 7), []
    evaluator, target = in_torch(model, scan, y)
    position, original = target.draw_start(), scans._all_at_once
    monkeypatch.setattr(scans, "_all_at_once", lambda *x: found.append(original(*x)) or found[-1])
    state = evaluator(position)
    assert found and all(found)
    assert_close((state.log_density, state.gradient), unrolled_state(model, y, target, position))


def test_a_large_carry_goes_in_blocks(monkeypatch):
    evaluator, target = in_torch(models.smoothing, scan, torch.randn(2 * LONG_LOOP + 7))
    expected = evaluator(position := target.draw_start())
    monkeypatch.setattr(scans, "_LARGEST_JACOBIANS", 4 * LONG_LOOP)
    assert_close(evaluator(position), expected)


def test_torch_does_not_trust_the_carries_that_native_code_suggests(monkeypatch):
    evaluator, target = in_torch(models.smoothing, scan, torch.randn(LONG_LOOP + 7))
    position, original = target.draw_start(), scans._suggested_carries
    expected = evaluator(position)
    monkeypatch.setattr(scans, "_suggested_carries", lambda *x: [c + 1e-5 for c in original(*x)])
    assert_close(evaluator(position), expected)


def test_the_body_is_called_and_recorded_as_often_for_any_length():
    def cost(length):
        calls = []

        def counting(f, *args):
            return scan(lambda *row: calls.append(None) or f(*row), *args)

        evaluator, target = in_torch(models.smoothing, counting, torch.randn(length))
        tape = recorder.record(evaluator, [target.draw_start()], recorder.Recorder())
        return len(calls), len(tape.entries)

    assert cost(100_000) == cost(200)


def test_the_work_is_linear_in_the_length():
    short, long = (natively(local_level, torch.randn(n))[0].elements for n in (1000, 2000))
    assert long < 2.1 * short


def test_it_stays_a_loop_in_a_potential_function():
    y, calls = torch.randn(10_000), []

    def potential(z):
        def step(total, y):
            calls.append(None)
            return total + (y - z["mean"]) ** 2 / 2, None

        return scan(step, 0.0, y)[0]

    kernel = Langevin(potential_fn=potential, backend="native")
    mcmc = run(kernel, draws=1000, initial_params={"mean": torch.zeros(())})
    assert_moments(draws_of(mcmc, "mean"), y.mean(), 0.01)
    assert len(calls) < len(y)


def local_level(y, length=None):
    def step(x, y):
        x = pyro.sample("x", dist.Normal(0.8 * x, 1.0))
        pyro.sample("y", dist.Normal(x, 0.7), obs=y)
        return x, 2 * x

    start = pyro.sample("start", dist.Normal(0.0, 1.0))
    return scan(step, start, y, length)


def kalman_smoother(y):
    """The mean and standard deviation of each state of `local_level`."""
    mean, variance, filtered = 0.0, 1.0, []
    for datum in y.tolist():
        mean, variance = 0.8 * mean, 0.64 * variance + 1
        gain = variance / (variance + 0.49)
        mean, variance = mean + gain * (datum - mean), (1 - gain) * variance
        filtered.append((mean, variance))
    smoothed = [filtered.pop()]
    for m, v in reversed(filtered):
        (mean, variance), gain = smoothed[-1], 0.8 * v / (0.64 * v + 1)
        smoothed.append((m + gain * (mean - 0.8 * m), v + gain**2 * (variance - 0.64 * v - 1)))
    means, variances = torch.tensor(smoothed[::-1]).T
    return means, variances.sqrt()


@pytest.mark.parametrize(("backend", "length", "draws"), [("native", 30, 4000), ("torch", 3, 600)])
def test_a_state_space_model_agrees_with_the_kalman_smoother(backend, length, draws):
    y = 2 * torch.randn(length)
    mcmc = run(Langevin(local_level, backend=backend), y, draws=draws, warmup=150)
    assert mcmc.get_samples().keys() == {"start", "x"}
    assert_moments(draws_of(mcmc, "x"), *kalman_smoother(y))


@pytest.mark.parametrize("kernel", [Langevin, pyro_samplers.MetropolisHastings])
def test_the_scale_of_a_random_walk_agrees_with_quadrature(kernel):
    """Warm-up reparameterises such a funnel, and sees only the first step's distribution."""

    def model(y):
        drift = pyro.sample("log_drift", dist.Normal(-1.0, 1.0)).exp()

        def step(x, y):
            x = pyro.sample("x", dist.Normal(x, drift))
            pyro.sample("y", dist.Normal(x, 1.0), obs=y)
            return x, None

        scan(step, 0.0, y)

    y, logs, times = torch.randn(6) + 1, torch.linspace(-7, 4, 400), torch.arange(1.0, 7)
    covariances = (2 * logs).exp()[:, None, None] * times.minimum(times[:, None]) + torch.eye(6)
    marginal = dist.MultivariateNormal(torch.zeros(6), covariances).log_prob(y)
    weights = (marginal - (logs + 1) ** 2 / 2).softmax(0)
    mean = weights @ logs
    mcmc = run(kernel(model, backend="native"), y)
    assert_moments(draws_of(mcmc, "log_drift"), mean, (weights @ (logs - mean) ** 2).sqrt())


def test_discrete_states_agree_with_enumeration():
    moves, y = torch.tensor([[0.9, 0.1], [0.3, 0.7]]), torch.tensor([0.2, 1.5, -0.3, 0.9])

    def model():
        def step(state, y):
            state = pyro.sample("state", dist.Categorical(moves[state]))
            pyro.sample("y", dist.Normal(state.double(), 1.0), obs=y)
            return state, None

        scan(step, 0, y)

    paths = torch.cartesian_prod(*[torch.arange(2)] * 4)
    before = torch.nn.functional.pad(paths, (1, -1))
    weights = (moves[before, paths].log() - (y - paths) ** 2 / 2).sum(1).softmax(0)
    mean = weights @ paths.double()
    mcmc = run(pyro_samplers.Gibbs(model, backend="native"))
    assert_moments(draws_of(mcmc, "state").double(), mean, (mean * (1 - mean)).sqrt())


@pytest.mark.parametrize("reverse", [False, True])
def test_a_trace_has_stacked_sites_and_the_loops_density(reverse):
    y = torch.randn(5)
    trace = poutine.trace(models.coupled).get_trace(scan, y, reverse)
    values = {name: site["value"] for name, site in trace.nodes.items() if site["type"] == "sample"}
    shapes = {"scale": (), "y": (5,), "a": (5, 2), "b": (5,), "total": (5,), "penalty": (5, 0)}
    assert {name: value.shape for name, value in values.items()} == shapes
    assert_close(values["total"], values["a"].sum(1) + values["b"])
    rows = {f"{name}@{t}": values[name][t] for name in "ab" for t in range(5)}
    twin = poutine.trace(poutine.condition(models.coupled, rows | {"scale": values["scale"]}))
    assert_close(trace.log_prob_sum(), twin.get_trace(unrolled, y, reverse).log_prob_sum())


def test_without_handlers_it_is_a_loop_over_nests():
    xs = {"u": torch.arange(4.0), "v": [None, torch.ones(4, 2)]}
    carry, ys = scan(lambda c, x: (c + x["u"], (c, {"w": c * x["v"][1]})), 1.0, xs, reverse=True)
    assert carry == 7 and ys[0].tolist() == [7, 6, 4, 1] and ys[1]["w"].shape == (4, 2)


def test_draws_feed_predictive_and_arviz():
    y = torch.randn(6)
    mcmc = run(Langevin(local_level), y, draws=300)
    draws = mcmc.get_samples()
    data = to_arviz(mcmc, posterior_predictive=True)
    expected = dist.Normal(draws["x"], 0.7).log_prob(y)
    assert list(data.log_likelihood.data_vars) == ["y"]
    assert_close(torch.tensor(data.log_likelihood["y"].values).flatten(0, 1), expected)
    for simulated in (
        Predictive(local_level, draws)(None, 6)["y"],
        torch.tensor(data.posterior_predictive["y"].values).flatten(0, 1),
    ):
        assert_moments((simulated - draws["x"]).reshape(1, -1), 0.0, 0.7)


def test_predictive_forecasts_beyond_the_given_steps():
    given = {"start": torch.zeros(600), "x": torch.full((600, 2), 5.0)}
    x = Predictive(local_level, given, return_sites=["x"])(None, 3)["x"]
    assert (x[:, :2] == 5).all()
    assert_moments(x[None, :, 2], 4.0, 1.0)


def test_the_prior_follows_the_recursion():
    x = ancestral_sample(local_level, torch.zeros(3), num_samples=4000)["x"]
    assert_moments((x[None, :, 1:] - 0.8 * x[None, :, :-1]), 0.0, 1.0)


def test_pyros_nuts_and_svi_see_the_same_model():
    y = torch.tensor([3.0, -2.0, 1.0])
    _, potential, _, _ = pyro.infer.mcmc.util.initialize_model(local_level, (y,))
    evaluator, target = in_torch(local_level, y)
    position = target.draw_start().requires_grad_()
    energy, state = potential(target.unconstrained.unpack(position)), evaluator(position)
    assert_close(-energy, state.log_density)
    assert_close(-torch.autograd.grad(energy, position)[0], state.gradient)
    guide = AutoNormal(local_level)
    svi = SVI(local_level, guide, pyro.optim.ClippedAdam({"lr": 0.2, "lrd": 0.985}), Trace_ELBO())
    for _ in range(300):
        svi.step(y)
    mean, sd = kalman_smoother(y)
    assert ((guide.median()["x"] - mean).abs() < sd / 2).all()


def test_conditioning_from_outside_is_observing():
    y = torch.randn(4)
    conditioned, target = natively(poutine.condition(local_level, {"y": y}), None, 4)
    position = target.draw_start()
    assert_close(conditioned(position), in_torch(local_level, y)[0](position))


def test_a_reparameteriser_works_in_the_body():
    def model(loop, y):
        scale = pyro.sample("scale", dist.LogNormal(0.0, 1.0))

        @poutine.reparam(config={"x": LocScaleReparam(0.0)})
        def step(x, y):
            x = pyro.sample("x", dist.Normal(x, scale))
            pyro.sample("y", dist.Normal(x, 1.0), obs=y)
            return x, None

        loop(step, torch.zeros(()), y)

    native, target = natively(model, scan, y := torch.randn(5))
    state = native(position := target.draw_start())
    assert_close((state.log_density, state.gradient), unrolled_state(model, y, target, position))


def test_obs_mask_imputes_the_gaps():
    def model(y):
        def step(x, y):
            x = pyro.sample("y", dist.Normal(x, 1.0), obs=y.nan_to_num(), obs_mask=~y.isnan())
            return x, None

        scan(step, 0.0, y)

    mcmc = run(Langevin(model, backend="native"), torch.tensor([1.0, math.nan, 4.0]))
    assert_moments(draws_of(mcmc, "y_unobserved")[..., 1], 2.5, 0.5**0.5)


def test_an_enumerated_site_outside_is_right_here_and_refused_by_pyro():
    def model(y):
        side = pyro.sample("side", dist.Bernoulli(0.3), infer={"enumerate": "parallel"})
        pyro.sample("other", dist.Normal(0.0, 1.0))
        scan(lambda x, y: (pyro.sample("y", dist.Normal(x + side, 1.0), obs=y), None), 0.0, y)

    y = torch.tensor([0.9, 1.5])
    chance = (math.log(3 / 7) + y[-1] - len(y) / 2).sigmoid()
    mcmc = run(Langevin(model, backend="native"), y)
    assert_moments(draws_of(mcmc, "side"), chance, (chance * (1 - chance)).sqrt())
    with pytest.raises(ModelError, match="Pyro's enumeration"):
        pyro.infer.mcmc.util.initialize_model(model, (y,))


def walk(make, name="x"):
    return scan(lambda x, _: (pyro.sample(name, make(x)), None), torch.zeros(()), length=4)


def in_a_plate():
    with pyro.plate("outside", 3):
        walk(lambda x: dist.Normal(x, 1.0))


def renaming():
    names = iter("abcd")
    scan(lambda x, _: (pyro.sample(next(names), dist.Normal(x, 1.0)), None), 0, length=4)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: walk(lambda x: dist.Uniform(x - 1, x + 1)), "bounds of latent site 'x' change"),
        (in_a_plate, "Move that into the body"),
        (poutine.reparam(partial(local_level, torch.ones(3)), {"x": LocScaleReparam(0.0)}), "Move"),
        (renaming, "only some steps"),
    ],
)
def test_what_cannot_be_stacked_is_refused(model, message):
    with pytest.raises(ModelError, match=message):
        in_torch(model)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((lambda c, x: (c, x), 0.0), "given none"),
        ((lambda c, x: (c, x), 0.0, torch.ones(3), 4), r"given \[3, 4\]"),
        ((lambda c, x: c, 0.0, torch.ones(3)), "must return a pair"),
        ((lambda c, x: (c + x, c), 0.0, torch.ones(3, 2)), "same shapes at every step"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        scan(*arguments)
