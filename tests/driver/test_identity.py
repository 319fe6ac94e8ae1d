"""A checkpoint is refused for any other model, and never for the same one."""

import shutil
import time
from functools import partial

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

from pyro_samplers import (
    SGLD,
    SIR,
    CheckpointError,
    Gibbs,
    Langevin,
    MetropolisHastings,
    Tempered,
)
from pyro_samplers.driver.checkpoint import file
from pyro_samplers.kernels import metropolis_hastings
from pyro_samplers.proposals import Fitted, RandomWalk
from pyro_samplers.target.patches.replacements import unreplaced
from tests.driver import stored_runs
from tests.driver.splitting import seeded
from tests.running import normal_mean

pytestmark = pytest.mark.filterwarnings("ignore::pyro_samplers.SamplingWarning")
ROWS = torch.linspace(-1, 5, 200_000)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.pt"


def walk(model, backend="torch"):
    return MetropolisHastings(model, proposal=RandomWalk(1e-3), thinning=1, backend=backend)


def resume(path, kernel, draws=2, **options):
    return seeded(kernel, draws=draws, warmup=0, checkpoint=path, **options)


def edit(path, change):
    stored = file.read(path)
    change(stored)
    file.write(path, stored)


def from_another_processor(stored):
    stored["fingerprint"]["arithmetic"] = "other"


def as_first_released(stored):
    del stored["fingerprint"], stored["identity"]["given"]


def many_rows(sd=1.0, rows=ROWS):
    mu = pyro.sample("mu", dist.Normal(0.0, sd))
    with pyro.plate("rows", len(rows)):
        pyro.sample("y", dist.Normal(mu, 1.0), obs=rows)


def one_datum(by=0.0):
    rows = ROWS.numpy().copy()
    rows[12345] += by
    many_rows(rows=torch.from_numpy(rows))


def cut_tail(at=50.0):
    x = pyro.sample("x", dist.Normal(0.0, 1.0))
    pyro.factor("cut", torch.where(x > at, -torch.inf, 0.0))


def branching_tail(cut=False):
    x = pyro.sample("x", dist.Cauchy(0.0, 1.0))
    pyro.factor("cut", torch.tensor(-3.0 if cut and x.item() < -40 else 0.0))


def table(entry=0.0):
    k = pyro.sample("k", dist.Categorical(torch.ones(500)))
    means = np.zeros(500)
    means[321] = entry
    pyro.sample("x", dist.Normal(torch.tensor(means)[k], 1.0))


def python_list(entry=0.0):
    k, on = pyro.sample("k", dist.Poisson(2.0)), pyro.sample("on", dist.Categorical(torch.ones(2)))
    pyro.sample("x", dist.Normal({17: entry}.get(int(k), 0.0) + on, 1.0))


def bounded(low=0.0):
    x = pyro.sample("x", dist.ImproperUniform(dist.constraints.greater_than(low), (), ()))
    pyro.factor("decay", -x)


def scaled(scale=1.0):
    with pyro.poutine.scale(scale=scale):
        many_rows()


CHANGES = [
    (many_rows, 3.0),
    (many_rows, 1.001),
    (many_rows, 1.000001),
    (one_datum, 1e-6),
    (cut_tail, 50.1),
    (branching_tail, True),
    (table, 1e-3),
    (python_list, 0.1),
    (bounded, 1e-6),
    (scaled, 1.001),
]


@pytest.mark.parametrize("model, change", CHANGES)
def test_the_least_change_is_refused(model, change, path):
    resume(path, walk(model))
    with pytest.raises(CheckpointError, match="model or its data have changed"):
        resume(path, walk(partial(model, change)))
    assert resume(path, walk(model), draws=3).num_samples == 3


@pytest.mark.parametrize("model, change", [(many_rows, 1.001), (one_datum, 0.05)])
def test_a_small_change_is_refused_on_another_processor(model, change, path):
    resume(path, walk(model))
    edit(path, from_another_processor)
    with pytest.raises(CheckpointError, match="the log density of '(mu|y)' differs"):
        resume(path, walk(partial(model, change)))


def test_a_potential(path):
    def kernel(sd):
        return Langevin(potential_fn=lambda p: (p["x"] - ROWS).square().sum() + p["x"] ** 2 / sd)

    options = {"initial_params": {"x": torch.zeros(2)}}
    resume(path, kernel(1.0), **options)
    with pytest.raises(CheckpointError, match="a number that the model uses differs"):
        resume(path, kernel(1.001), **options)
    assert resume(path, kernel(1.0), draws=3, **options).num_samples == 3


def cancelling(rounding=1.0):
    """Large counts and a smooth process, whose terms are small differences of large numbers."""
    x = torch.linspace(0, 1, 30) * rounding
    rate, length = (pyro.sample(name, dist.LogNormal(0.0, 0.1)) for name in ("rate", "length"))
    pyro.sample("count", dist.Poisson(3e4 * rate * rounding), obs=torch.tensor(30100.0))
    covariance = (-(((x[:, None] - x) / length) ** 2)).exp() + 1e-3 * torch.eye(30)
    pyro.sample("f", dist.MultivariateNormal(0 * x, covariance), obs=x.sin())


def test_other_rounding_is_accepted_from_another_processor(path):
    resume(path, walk(cancelling))
    edit(path, from_another_processor)
    assert resume(path, walk(partial(cancelling, 1 + 1e-7)), draws=3).num_samples == 3


@pytest.mark.parametrize("is_old", [False, True])
@pytest.mark.parametrize("first, second", [("native", "torch"), ("torch", "native")])
def test_another_back_end_is_accepted(first, second, is_old, path):
    resume(path, walk(many_rows, first))
    edit(path, as_first_released if is_old else lambda stored: None)
    assert resume(path, walk(many_rows, second), draws=3).kernel.backend == second


def test_the_same_density_in_other_words_is_accepted(path):
    def reworded():
        mu = pyro.sample("mu", dist.Normal(0, 1))
        pyro.deterministic("twice", 2 * mu)
        pyro.sample("y", dist.Normal(0.0, 1.0).expand(ROWS.shape).to_event(0), obs=ROWS - mu)

    resume(path, walk(many_rows))
    assert resume(path, walk(reworded), draws=3).num_samples == 3


@pytest.mark.parametrize("sd", [3.0, 1.2])
def test_an_old_file_is_held_to_its_native_log_densities(sd, path):
    options = {"draws": 5, "warmup": 100, "checkpoint": path}
    seeded(Langevin(many_rows), **options)
    edit(path, as_first_released)
    with pytest.raises(CheckpointError, match="model or its data have changed"):
        seeded(Langevin(partial(many_rows, sd)), **options)


def test_an_old_file_with_clamped_probabilities_goes_on(path):
    def model():
        slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
        pyro.sample(
            "y", dist.Bernoulli((slope * torch.tensor(100.0)).sigmoid()), obs=torch.zeros(())
        )

    options = {"num_chains": 1, "initial_params": {"slope": torch.tensor(1.0)}}
    with unreplaced():
        resume(path, walk(model), **options)
    edit(path, as_first_released)
    draws = resume(path, walk(model), draws=20, **options).get_samples()["slope"]
    assert len(draws.unique()) > 5  # the stored log density is far above any that is now reached


def test_a_model_that_is_slow_far_out_is_not_followed_there(path):
    def model():
        x = pyro.sample("x", dist.Normal(0.0, 1.0))
        reached.append(abs(x.item()))
        time.sleep(0.2 * (reached[-1] > 15))

    reached = []
    resume(path, walk(model))
    assert 15 < max(reached) < 100


def stored_copy(name, tmp_path):
    return tmp_path / shutil.copy(stored_runs.FOLDER / f"v1-{name}.pt", tmp_path)


@pytest.fixture(params=["released", "present"])
def stored(request, tmp_path):
    def make(name):
        if request.param == "released":
            return stored_copy(name, tmp_path)
        stored_runs.continued(path := tmp_path / f"v1-{name}.pt", 2)
        return path

    return make


@pytest.mark.parametrize("name", ["langevin", "metropolis", "sir", "tempered", "sgld", "gibbs"])
def test_our_defaults_may_change(name, stored, monkeypatch):
    path = stored(name)
    for kernel_class, option, default in [
        (Langevin, "target_accept_prob", 0.7),
        (Langevin, "num_steps", 3),
        (SIR, "num_candidates", 8),
        (SGLD, "control_variates", False),
        (Gibbs, "scan", "random"),
    ]:
        monkeypatch.setitem(kernel_class.__init__.__kwdefaults__, option, default)
    monkeypatch.setattr(metropolis_hastings, "_default", RandomWalk)
    assert stored_runs.continued(path, 22).num_samples == 22


MODEL = stored_runs.model


@pytest.mark.parametrize(
    "name, kernel, message",
    [
        ("langevin", Langevin(MODEL, target_accept_prob=0.7), "target_accept_prob=0.85, not 0.7"),
        ("langevin", Langevin(partial(MODEL, sd=1.001)), "model or its data have changed"),
        ("sir", SIR(MODEL, proposal=Fitted(df=3), local_moves=0), "df=None, not 3"),
        ("walk", MetropolisHastings(MODEL, proposal=RandomWalk(1.0)), "thinning=2, not None"),
        ("walk", MetropolisHastings(MODEL, proposal=RandomWalk(), thinning=2), "scale=1.0, not"),
        ("walk", MetropolisHastings(MODEL, thinning=2), "'RandomWalk', not 'Mixture'"),
        ("gibbs", Gibbs(stored_runs.discrete, scan="random"), "scan='fixed', not 'random'"),
        ("tempered", Tempered(Langevin(MODEL)), "num_temperatures=3, not None"),
    ],
)
def test_an_option_that_the_user_changes_or_drops_is_refused(name, kernel, message, stored):
    with pytest.raises(CheckpointError, match=message):
        stored_runs.continued(stored(name), 22, kernel)


def test_a_default_may_be_spelled_out(stored):
    kernel = Langevin(MODEL, target_accept_prob=0.85, thinning="auto")
    assert stored_runs.continued(stored("langevin"), 22, kernel).num_samples == 22


def test_a_global_that_changes_between_run_and_save(path):
    shift = {"by": 0.0}
    kernel = Langevin(lambda: normal_mean(ROWS[:3] + shift["by"]))
    mcmc = seeded(kernel, draws=2, warmup=0)
    shift["by"] = 1.0
    mcmc.save(path)
    with pytest.raises(CheckpointError, match="model or its data have changed"):
        resume(path, kernel)
