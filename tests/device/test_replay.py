"""A CUDA graph, with or without fused operators, computes what the function does."""

import pytest
import torch

from pyro_samplers import NUTS, Langevin
from pyro_samplers.compiler import Replayed, replay
from tests.checks import assert_posterior
from tests.compiler.test_replay import assert_replayed, logistic_terms
from tests.running import MEAN_AND_RATE, Y, draws_of, mean_and_rate, run


@pytest.fixture(autouse=True)
def on_cuda(device, as_default):
    if device.type != "cuda":
        pytest.skip("only CUDA has graphs")


@pytest.mark.parametrize("is_large", [False, True])
def test_a_graph_follows_its_argument(is_large, monkeypatch):
    monkeypatch.setattr(replay, "_ELEMENTS_TO_FUSE", 0 if is_large else 2**62)
    replayed = Replayed(logistic_terms(torch.randn(50, 3)))
    assert_replayed(replayed)
    assert not any(isinstance(x, torch.fx.GraphModule) for x in replayed.programs.values())


def test_an_operator_that_waits_is_left_out_of_a_graph_and_still_raises():
    replayed = Replayed(lambda x: (torch.linalg.cholesky((x + 9).diag()),))
    assert_replayed(replayed)
    with pytest.raises(torch.linalg.LinAlgError):
        replayed(torch.full((3,), -10.0))


@pytest.mark.parametrize("kernel_class", [Langevin, NUTS])
def test_many_chains_sample_the_posterior_and_a_seed_repeats_them(kernel_class):
    def seeded():
        torch.manual_seed(0)
        return run(kernel_class(mean_and_rate), Y.cuda(), draws=40, warmup=60, num_chains=100)

    mcmc = seeded()
    assert set(mcmc._chains.plan.density.replayed.programs) >= {1, 104}
    assert_posterior(mcmc, MEAN_AND_RATE)
    assert torch.equal(draws_of(mcmc, "mu"), draws_of(seeded(), "mu"))
