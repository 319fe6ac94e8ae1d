"""What a run hands out: a file's results without the model, and draws on the right scale."""

import arviz as az
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.mcmc.api import StreamingMCMC
from pyro.infer.mcmc.util import initialize_model

from pyro_samplers import MCMC, CheckpointError, Langevin, Tempered, ancestral_sample, to_arviz
from pyro_samplers.driver.checkpoint import file
from tests.driver.splitting import assert_same_run, seeded
from tests.driver.stored_runs import FOLDER, STORED_DRAWS
from tests.running import Y, mean_and_rate, normal_mean, run


@pytest.mark.parametrize("wrap", [lambda kernel: kernel, Tempered])
def test_a_loaded_run_has_the_results_of_the_live_one(wrap, tmp_path, capsys):
    live = seeded(wrap(Langevin(mean_and_rate)), Y, draws=50, checkpoint=tmp_path / "run.pt")
    loaded = MCMC.load(tmp_path / "run.pt")
    assert_same_run(loaded, live)
    assert repr(loaded.diagnostics()) == repr(live.diagnostics())
    tables = [(mcmc.summary(), capsys.readouterr().out) for mcmc in (live, loaded)]
    assert tables[0] == tables[1]
    ours, theirs = to_arviz(loaded), to_arviz(live)
    assert all(ours[group].identical(theirs[group]) for group in ("posterior", "sample_stats"))
    with pytest.raises(RuntimeError, match=r"extend needs the model.*checkpoint=.*run\.pt"):
        loaded.extend(10)
    with pytest.raises(ValueError, match=r"needs a model.*was loaded"):
        to_arviz(loaded, posterior_predictive=True)


@pytest.mark.parametrize("stored", sorted(FOLDER.glob("*.pt")), ids=lambda path: path.stem)
def test_a_stored_checkpoint_loads(stored):
    mcmc, chains = MCMC.load(stored), file.read(stored)["chains"]
    assert (mcmc.num_chains, mcmc.num_samples) == (len(chains), STORED_DRAWS)
    assert torch.equal(mcmc.get_samples()["mu"][:STORED_DRAWS], chains[0]["draws"]["mu"])
    assert mcmc.diagnostics()["transitions per draw"]["chain 0"] == chains[0]["thinning"]
    assert "rate" in az.summary(to_arviz(mcmc)).index


def test_loading_an_unfinished_run(tmp_path):
    seeded(Langevin(normal_mean), Y, draws=10, checkpoint=(path := tmp_path / "run.pt"))
    stored = file.read(path)
    file.write(path, stored | {"chains": [None, stored["chains"][1]]})
    assert MCMC.load(path).get_samples(group_by_chain=True)["mu"].shape == (1, 10)
    file.write(path, stored | {"chains": [None, None]})
    with pytest.raises(CheckpointError, match="no draws yet"):
        MCMC.load(path)


def test_a_loaded_potential_has_been_transformed(tmp_path):
    start, potential_fn, transforms, _ = initialize_model(mean_and_rate, (Y,))
    options = {"initial_params": start, "transforms": transforms, "checkpoint": tmp_path / "run.pt"}
    live = run(Langevin(potential_fn=potential_fn), draws=50, **options)
    assert_same_run(MCMC.load(tmp_path / "run.pt"), live)
    assert live.get_samples()["rate"].min() > 0


@pytest.mark.parametrize("driver", [pyro.infer.MCMC, StreamingMCMC])
def test_pyros_drivers_may_not_transform_a_models_draws(driver):
    transforms = initialize_model(mean_and_rate, (Y,))[2]
    kernel = Langevin(mean_and_rate)
    with pytest.raises(ValueError, match="given transforms for 'rate', and"):
        driver(kernel, 5, transforms=transforms, disable_progbar=True).run(Y)
    driver(kernel, 5, transforms={"mu": transforms["mu"]}, disable_progbar=True).run(Y)


def test_nor_may_they_with_chains_in_processes(monkeypatch):
    monkeypatch.setattr(pyro.infer.mcmc.api.mp, "cpu_count", lambda: 3)
    options = {"transforms": initialize_model(mean_and_rate, (Y,))[2], "mp_context": "fork"}
    with pytest.raises(ValueError, match="given transforms for 'rate'"):
        run(Langevin(mean_and_rate), Y, draws=5, driver=pyro.infer.MCMC, num_chains=2, **options)


def test_old_effects_do_not_fit_new_groups():
    def model(data):
        with pyro.plate("groups", len(data["y"])):
            effect = pyro.sample("effect", dist.Normal(0.0, 1.0))
            pyro.sample("y", dist.Normal(effect, 1.0), obs=data["y"])

    mcmc = run(Langevin(model), data := {"y": Y}, draws=10, warmup=0, num_chains=2)
    with pytest.raises(ValueError, match="not grouped by chain"):
        ancestral_sample(model, data, given=mcmc.get_samples(group_by_chain=True))
    data["y"] = torch.zeros(5)
    with pytest.raises(ValueError, match=r"other groups.*leave 'effect' out of given"):
        ancestral_sample(model, data, given=mcmc.get_samples())
    with pytest.raises(ValueError, match="'effect' have shape .* changed since the run"):
        to_arviz(mcmc, posterior_predictive=True)
