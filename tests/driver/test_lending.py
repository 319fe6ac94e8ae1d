"""The chains of a run share the coordinates that the first one learns."""

from concurrent.futures import ThreadPoolExecutor

import pyro
import pyro.distributions as dist
import pytest
import torch

from pyro_samplers import Langevin
from pyro_samplers.geometry import LocationScale
from pyro_samplers.transitions.state import parts_of
from tests.driver.splitting import assert_same_run, seeded
from tests.driver.test_warmup_checkpoints import Windows
from tests.running import draws_of
from tests.warmup.test_coordinates import check_funnel, flat, funnel


@pytest.fixture(autouse=True)
def float64():
    torch.set_default_dtype(torch.float64)


def funnels(model=funnel, **options):
    return seeded(Langevin(model), **{"draws": 200, "warmup": 500, "num_chains": 3} | options)


def scales_of(mcmc):
    transforms = (next(parts_of(chain.transition, LocationScale)) for chain in mcmc._chains.states)
    return [transform.log_scale for transform in transforms]


def test_chains_share_coordinates_but_no_position():
    mcmc = funnels(draws=3000)
    first, *others = scales_of(mcmc)
    assert all(torch.equal(first, other) for other in others)
    v = draws_of(mcmc, "v")
    assert len(v[:, 0].unique()) == 3
    check_funnel(v)


def test_a_chain_in_another_mode_learns_its_own(monkeypatch):
    def two_funnels():
        funnel()
        pyro.factor("modes", dist.Normal(50.0, 1.0).log_prob(flat("side", 1).abs()).sum())

    # With no search for modes, each chain stays where it starts.
    monkeypatch.setattr("pyro_samplers.warmup.schedule.multistart", lambda _, chain, starts: chain)
    sides = torch.tensor([[50.0], [-50.0], [50.0]])
    start = {"v": torch.zeros(3), "x": torch.ones(3, 9), "side": sides}
    with pytest.warns(match="R-hat"):
        first, far, near = scales_of(funnels(two_funnels, initial_params=start))
    assert torch.equal(first, near) and not torch.equal(first, far)


@pytest.mark.filterwarnings("ignore::pyro_samplers.SamplingWarning")
def test_the_draws_do_not_depend_on_where_chains_run():
    alone = funnels(num_threads=1)
    assert_same_run(funnels(num_threads=3), alone)
    with ThreadPoolExecutor(2) as pool:
        assert_same_run(funnels(executor=pool), alone)


@pytest.mark.filterwarnings("ignore::pyro_samplers.SamplingWarning")
@pytest.mark.parametrize("share", [0.2, 0.4, 0.5, 0.6, 0.7, 0.9])
def test_a_run_goes_on_from_either_side_of_the_lending(share, monkeypatch, tmp_path):
    windows, options = Windows(monkeypatch), {"checkpoint": tmp_path / "run.pt", "num_threads": 1}
    whole, total = windows.of(funnels, num_threads=1)
    windows.stop(funnels, int(share * total), **options)
    assert_same_run(windows.of(funnels, seed=2, **options)[0], whole)
