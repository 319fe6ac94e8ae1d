"""Chains as one batch on the device: where their tensors are, and when the host waits for it."""

import warnings
from contextlib import contextmanager
from functools import partial

import pyro
import pytest
import torch

from pyro_samplers import (
    SIR,
    EnergyModel,
    Langevin,
    MetropolisHastings,
    PlainLangevin,
    annealed_langevin,
    train_ebm,
)
from pyro_samplers.driver.vectorised.batcher import Batcher
from tests.device import stand_in
from tests.energy.test_targets import Bowl
from tests.running import draws_of, run

pytestmark = pytest.mark.filterwarnings("ignore::pyro_samplers.SamplingWarning")

MALA = partial(Langevin, step_size=0.05, adapt_step_size=False, num_steps=1)


@contextmanager
def counting_waits(device):
    """Yields a list, which gets their number."""
    found = []
    if device.type == "cuda":
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield found
            finally:
                torch.cuda.set_sync_debug_mode("default")
        found.append(sum("synchroniz" in str(warning.message) for warning in caught))
    else:
        before = stand_in.waits.total()
        yield found
        found.append(stand_in.waits.total() - before)


def batch(kernel, draws=1, warmup=0, chains=8, **options):
    mcmc = run(kernel, draws=draws, warmup=warmup, num_chains=chains, **options)
    assert "move as one batch" in kernel.backend_reason
    return mcmc


def bowl(device):
    return EnergyModel(Bowl().to(device), 2)


@pytest.fixture
def waits_in_blocks(device, monkeypatch):
    """For each block of draws from now on."""

    def counted(*args):
        with counting_waits(device) as found:
            values = draw(*args)
        waits.extend(found)
        return values

    waits, draw = [], Batcher.run
    monkeypatch.setattr(Batcher, "run", counted)
    monkeypatch.setattr("pyro_samplers.driver.vectorised.sampling._TRANSITIONS_PER_CHUNK", 6)
    return waits


@pytest.mark.parametrize(
    "kernel_class",
    [MALA, PlainLangevin, MetropolisHastings, SIR],
    ids=["MALA", "plain", "MH", "SIR"],
)
def test_the_host_waits_twice_for_a_block_at_most(kernel_class, device, waits_in_blocks, tmp_path):
    """Once for the draws, and once for any counts of loops, which are on the device by then."""
    options = {"checkpoint": tmp_path / "run"}
    batch(kernel_class(bowl(device), thinning=2), **options)
    x = draws_of(batch(kernel_class(bowl(device), thinning=2), draws=20, **options), "x")
    assert (x.device, x.dtype) == (device, torch.float32)
    assert 1 <= min(waits_in_blocks[-2:]) <= 2


def test_a_resumed_run_does_not_repeat_the_devices_noise(device, tmp_path):
    def walk(draws):
        pyro.set_rng_seed(0)
        flat = EnergyModel(torch.nn.Linear(1, 1).to(device).requires_grad_(False), 1)
        flat.energy.weight.zero_()
        kernel = PlainLangevin(flat, step_size=0.5, thinning=1)
        return draws_of(batch(kernel, draws, checkpoint=tmp_path / "run"), "x")

    steps = [walk(draws) for draws in (1, 2, 3)][-1].diff(dim=1)
    assert not torch.allclose(steps[:, 0], steps[:, 1], atol=1e-4)


def test_warm_up_with_the_device_as_the_default(as_default, device):
    def model():
        pyro.sample("x", pyro.distributions.Normal(torch.zeros(2), 1.0).to_event(1))

    mcmc = batch(Langevin(model, thinning=1), warmup=1, chains=3)
    assert draws_of(mcmc, "x").device == device


def test_scalar_priors_follow_the_data(device):
    def model():
        mu = pyro.sample("mu", pyro.distributions.Normal(0.0, 1.0))
        slope = pyro.sample("slope", pyro.distributions.Normal(0.0, 1.0))
        pyro.sample("y", pyro.distributions.Normal(mu + slope * y, y).to_event(1), obs=y)

    y = torch.ones(3, device=device)
    assert draws_of(batch(Langevin(model, num_steps=1, thinning=1)), "mu").device == device


def test_training_and_annealing_follow_the_network(device):
    energy = Bowl().to(device)
    history = train_ebm(energy, torch.randn(100, 2), num_iterations=2, disable_progbar=True)
    assert history.samples.device == device and energy.centre != 2
    start = torch.ones(3, 2, device=device)
    assert (
        annealed_langevin(lambda x, level: -x / level, start, [1.0], num_steps=2).device == device
    )
