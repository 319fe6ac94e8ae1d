"""What Pyro's own drivers expect of a kernel, for every kernel on both back ends."""

import json
import pickle

import arviz as az
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import MCMC
from pyro.infer.mcmc import api
from pyro.infer.mcmc.util import initialize_model

from pyro_samplers import SGLD, Langevin, PlainLangevin, Rejection, Tempered, to_arviz
from pyro_samplers.proposals import RandomWalk
from tests.checks import assert_posterior
from tests.running import (
    KERNELS,
    MEAN_AND_RATE,
    Y,
    draws_of,
    mean_and_rate,
    normal_mean,
    run,
)

pytestmark = pytest.mark.filterwarnings("ignore:num_chains=")


def tempered(*args, **options):
    return Tempered(Langevin(*args, **options), num_temperatures=2)


@pytest.fixture(params=[*KERNELS, SGLD, tempered, Rejection])
def kernel_class(request):
    return request.param


@pytest.fixture(params=["native", "torch"])
def backend(request):
    return request.param


@pytest.fixture
def make(kernel_class, backend):
    """Builds the kernel under test. Thinning is fixed, which keeps the torch back end quick."""

    def make(model=mean_and_rate, **options):
        return kernel_class(model, **{"backend": backend, "thinning": 1} | options)

    return make


@pytest.fixture(autouse=True)
def sequential_chains(monkeypatch):
    monkeypatch.setattr(api.mp, "cpu_count", lambda: 1)


def run_briefly(kernel, *args, draws=6, warmup=0, **options):
    return run(kernel, *args, draws=draws, warmup=warmup, driver=MCMC, **options)


def starts_seen(kernel, *args, **options):
    starts = []

    def note(kernel, params, stage, step):
        starts.append(kernel.initial_params)

    run_briefly(kernel, *args, draws=1, hook_fn=note, **options)
    return starts


def test_posterior_and_every_report(make, kernel_class, backend, capsys):
    if kernel_class in (SGLD, tempered) and backend == "torch":
        pytest.skip("slow, and their own tests check the posterior through torch")
    native, plain = backend == "native", kernel_class in (PlainLangevin, SGLD)
    kernel = make(thinning="auto" if native else 16 if plain else 2)
    chains, count = (2, 600) if native else (1, 250)
    mcmc = run_briefly(kernel, Y, draws=count, warmup=300 if native else 30, num_chains=chains)
    assert kernel.backend == backend
    assert_posterior(mcmc, MEAN_AND_RATE)

    mcmc.summary()
    printed = capsys.readouterr().out
    assert "rate" in printed and "Number of divergences" in printed
    diagnostics = mcmc.diagnostics()
    assert diagnostics["mu"]["n_eff"] > 0
    assert len(diagnostics["divergences"]) == chains
    assert 0 < diagnostics["acceptance rate"]["chain 0"] <= 1

    exported = to_arviz(mcmc)
    stats = exported["sample_stats"]
    for name in "lp", "acceptance_rate", "diverging", "n_steps":
        assert stats[name].shape == (chains, count)
    mu, rate = draws_of(mcmc, "mu"), draws_of(mcmc, "rate")
    log_likelihood = dist.Normal(mu[..., None], 1.0).log_prob(Y)
    log_prior = dist.Normal(0.0, 1.0).log_prob(mu) + dist.Gamma(2.0, 1.0).log_prob(rate)
    log_density = log_prior + log_likelihood.sum(-1) + rate.log() - rate + rate.log()
    np.testing.assert_allclose(stats["lp"], log_density.cpu(), rtol=1e-4)
    np.testing.assert_allclose(exported["log_likelihood"]["y"], log_likelihood.cpu(), rtol=1e-4)
    if hasattr(az, "from_pyro"):
        theirs = az.from_pyro(mcmc, log_likelihood=False)
        np.testing.assert_array_equal(theirs["sample_stats"]["diverging"], stats["diverging"])


@pytest.mark.parametrize("warmup", [0, 1, 7])
def test_short_warm_up(make, warmup):
    stages = []
    mcmc = run_briefly(make(), Y, warmup=warmup, hook_fn=lambda *call: stages.append(call[2]))
    assert stages == ["Warmup"] * warmup + ["Sample"] * 6
    assert (draws_of(mcmc, "rate") > 0).all() and draws_of(mcmc, "mu").isfinite().all()
    assert len(mcmc.diagnostics()["sample stats"]["chain 0"]["lp"]) == 6


def test_tuning_stops_with_warm_up(make):
    kernel, tunings = make(), []

    def note(kernel, params, stage, step):
        if stage == "Sample" and step in (0, 19):
            report = kernel.diagnostics()
            tunings.append((report.get("step size"), report["transitions per draw"]))

    run_briefly(kernel, Y, draws=20, warmup=3, hook_fn=note)
    assert tunings[0] == tunings[1]


def test_each_chain_draws_its_own_start(make):
    assert len({start["mu"].item() for start in starts_seen(make(), Y, num_chains=3)}) == 3


def test_initial_params_are_unconstrained_and_left_alone(make):
    given = {"mu": torch.tensor([5.0, -5.0]), "rate": torch.tensor([3.0, 0.0])}
    starts = starts_seen(make(), Y, num_chains=2, initial_params=given)
    assert [start["mu"].item() for start in starts] == [5.0, -5.0]
    assert [start["rate"].item() for start in starts] == pytest.approx([np.exp(3), 1.0])
    assert given["mu"].tolist() == [5.0, -5.0] and given["rate"].tolist() == [3.0, 0.0]


def test_a_used_kernel_is_as_good_as_new_even_after_a_failure(make):
    def fail(*call):
        raise RuntimeError("from the hook")

    def seeded(kernel):
        pyro.set_rng_seed(1)
        return draws_of(run_briefly(kernel, Y, warmup=2), "mu")

    kernel = make()
    first = seeded(kernel)
    with pytest.raises(RuntimeError, match="from the hook"):
        run_briefly(kernel, Y, hook_fn=fail)
    assert torch.equal(seeded(kernel), first)


def test_second_run_follows_its_own_supports(make):
    def model(top):
        pyro.sample("x", dist.Uniform(top - 1, top))

    mcmc = run_briefly(make(model), torch.tensor(1.0))
    assert draws_of(mcmc, "x").max() <= 1
    mcmc.run(torch.tensor(100.0))
    assert draws_of(mcmc, "x").min() >= 99


def test_save_params(make):
    mcmc = run_briefly(make(), Y, save_params=["rate", "rate"])
    assert set(mcmc.get_samples()) == {"rate"}
    with pytest.raises(ValueError, match="save_params names 'rat'.*'mu', 'rate'"):
        run_briefly(make(), Y, save_params=["rat"])


def test_outer_handlers_and_grad_mode_change_nothing(make):
    def seeded():
        pyro.set_rng_seed(1)
        return draws_of(run_briefly(make(), Y, disable_validation=False), "mu")

    plain = seeded()
    with torch.no_grad(), poutine.condition(data={"mu": torch.tensor(9.0)}):
        assert torch.equal(seeded(), plain)
    assert not plain.requires_grad


def test_keyword_arguments_reach_the_model(make):
    def model(*, low):
        pyro.sample("x", dist.Uniform(low, low + 1))

    mcmc = MCMC(make(model), 5, 0, disable_progbar=True)
    mcmc.run(low=40.0)
    assert draws_of(mcmc, "x").min() >= 40


def test_streaming_agrees_with_stored_draws(make):
    pyro.set_rng_seed(1)
    stored = run_briefly(make(), Y, num_chains=2)
    pyro.set_rng_seed(1)
    streamed = run(make(), Y, draws=6, warmup=0, driver=api.StreamingMCMC, num_chains=2)
    for (chain, name), statistics in streamed.get_statistics().items():
        torch.testing.assert_close(statistics["mean"], draws_of(stored, name)[chain].mean())
    assert len(streamed.get_statistics()) == 4
    assert set(streamed.diagnostics()["divergences"]) == {"chain 0", "chain 1"}


def test_potential_from_initialize_model(make, kernel_class, backend):
    start, potential_fn, transforms, _ = initialize_model(mean_and_rate, (Y,))
    native, plain = backend == "native", kernel_class in (PlainLangevin, SGLD)
    kernel = make(None, potential_fn=potential_fn, thinning="auto" if native else 1)
    draws, warmup = (500, 200) if native else (10, 0)
    options = {"draws": draws, "warmup": warmup, "initial_params": start}
    pyro.set_rng_seed(1)
    mcmc = run_briefly(kernel, transforms=transforms, **options)
    pyro.set_rng_seed(1)
    free = run_briefly(kernel, **options)
    torch.testing.assert_close(draws_of(free, "rate").exp(), draws_of(mcmc, "rate"))
    if native and not plain:
        assert_posterior(mcmc, MEAN_AND_RATE)


def test_reports_are_plain_and_survive_cleanup(make):
    kernel = make()
    kernel.setup(0, Y)
    params = kernel.initial_params
    for _ in range(5):
        params = kernel.sample(params)
    assert isinstance(json.loads(json.dumps(kernel.logging())), dict)
    report = kernel.diagnostics()
    kernel.cleanup()
    kernel.cleanup()
    assert len(pickle.loads(pickle.dumps(report))["sample stats"]["lp"]) == 5
    assert kernel.transforms == {}


def test_used_kernel_pickles(make):
    kernel = make()
    kernel.setup(0, Y)
    kernel.sample(kernel.initial_params)
    copy = pickle.loads(pickle.dumps(kernel))
    assert draws_of(run_briefly(copy, Y), "mu").shape == (1, 6)


class TestSampleMovesFromItsArgument:
    """Modes at ±30 are too far apart to cross, so the sign shows where a move began."""

    @staticmethod
    def two_modes():
        x = pyro.sample("x", dist.Normal(0.0, 100.0))
        pyro.factor("modes", -((x.abs() - 30) ** 2) / 2)

    @pytest.fixture
    def kernel(self, make, kernel_class):
        if kernel_class is Rejection:
            pytest.skip("its draws are independent")
        if kernel_class is tempered:
            pytest.skip("its replicas are there to cross between modes")
        local = {
            "MetropolisHastings": {"proposal": RandomWalk(1.0)},
            "SIR": {"proposal": dist.Normal(0.0, 1.0)},
        }
        kernel = make(self.two_modes, **local.get(kernel_class.__name__, {}))
        kernel.initial_params = {"x": torch.tensor(30.0)}
        return kernel

    @pytest.mark.parametrize("how", ["foreign", "replaced", "in place", "through numpy"])
    def test_after_draws_were_made_ahead(self, kernel, how):
        kernel.setup(0)
        params = kernel.initial_params
        for _ in range(30):
            params = kernel.sample(params)
        if how == "foreign":
            params = {"x": torch.tensor(-32.0)}
        elif how == "replaced":
            params["x"] = torch.tensor(-32.0)
        elif how == "in place":
            params["x"].fill_(-32.0)
        else:
            params["x"].numpy().fill(-32.0)
        assert kernel.sample(params)["x"] < -20
        assert len(kernel.diagnostics()["sample stats"]["lp"]) == 31


@pytest.mark.parametrize("wrap", [torch.tensor, np.array, list])
def test_sample_moves_from_a_long_vector_of_any_kind(wrap):
    kernel = PlainLangevin(potential_fn=lambda params: params["x"].square().sum(), step_size=1e-9)
    kernel.initial_params = {"x": torch.zeros(100)}
    kernel.setup(0)
    kernel.sample(kernel.initial_params)
    moved = kernel.sample({"x": wrap([5.0] * 100)})
    torch.testing.assert_close(moved["x"], torch.full((100,), 5.0), rtol=0, atol=1e-3)


def shifted_by_a_param(y):
    normal_mean(y)
    pyro.sample("shifted", dist.Uniform(pyro.param("low"), pyro.param("low") + 1))


@pytest.mark.parametrize("context", ["fork", "forkserver", "spawn"])
def test_parallel_chains(make, kernel_class, backend, context, monkeypatch):
    if context == "spawn" and (kernel_class, backend) != (Langevin, "native"):
        pytest.skip("a fork server also pickles and inherits nothing, but imports only once")
    if kernel_class is Rejection and backend == "torch":
        pytest.skip("each process would spend seconds on the fit and the bound")
    if kernel_class in (SGLD, tempered) and (context, backend) != ("fork", "native"):
        pytest.skip("slow, and test_used_kernel_pickles covers what these kernels add")
    api.mp.set_forkserver_preload(["arviz", "pyro_samplers", "pytest"])
    monkeypatch.setattr(api.mp, "cpu_count", lambda: 8)
    pyro.param("low", torch.tensor(7.0))
    mcmc = run_briefly(
        make(shifted_by_a_param), Y, draws=20, warmup=5, num_chains=2, mp_context=context
    )
    assert isinstance(mcmc.sampler, api._MultiSampler)
    shifted = draws_of(mcmc, "shifted")
    assert 7 <= shifted.min() and shifted.max() <= 8
    assert not torch.equal(*shifted)
    assert to_arviz(mcmc)["sample_stats"]["lp"].shape == (2, 20)
    # Workers are seeded as the caller is, so the first repeats a sequential chain.
    pyro.set_rng_seed(torch.initial_seed())
    alone = run_briefly(make(shifted_by_a_param), Y, draws=20, warmup=5)
    assert torch.equal(draws_of(alone, "shifted")[0], shifted[0])
