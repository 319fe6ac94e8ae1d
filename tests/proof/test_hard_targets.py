"""The default kernels get the quantiles right where NUTS struggles."""

import numpy as np
import pytest
import torch

from benchmarks.hard_targets import ONE_MODE, PROBABILITIES
from pyro_samplers import Langevin, MetropolisHastings, SamplingWarning
from pyro_samplers.diagnostics.mixing import stuck_warnings
from pyro_samplers.proposals import CrankNicolson, Fitted, Mixture, RandomWalk
from pyro_samplers.transitions import Stats
from tests.checks import assert_probability
from tests.proof.effort import sized
from tests.running import draws_of, each_exact_kernel, run


@each_exact_kernel
@pytest.mark.parametrize("name", ONE_MODE)
@pytest.mark.parametrize("seed", range(sized(1, 2)))
def test_quantiles(kernel_class, name, seed):
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(seed)
    model, quantile = ONE_MODE[name]
    mcmc = run(kernel_class(model), draws=sized(1000, 10_000), warmup=1000, num_chains=4)
    first = draws_of(mcmc, "v").reshape(4, mcmc.num_samples, -1)[..., 0]
    for probability in PROBABILITIES:
        assert_probability(first < quantile(probability), probability)


@pytest.mark.parametrize("seed", range(sized(1, 20)))
def test_a_kernel_that_misses_the_neck_warns(seed, monkeypatch):
    """In the model's own coordinates, even on the seeds where R-hat and ESS see nothing."""
    monkeypatch.setattr("pyro_samplers.kernels.checks.mixing_warnings", lambda *args: [])
    monkeypatch.setattr("pyro_samplers.warmup.schedule.takes_coordinates", lambda *args: False)
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(seed)
    centred = Mixture([Fitted(), CrankNicolson(), RandomWalk()])
    kernel = MetropolisHastings(ONE_MODE["centred_schools"].model, proposal=centred, thinning=200)
    with pytest.warns(SamplingWarning, match="stood still"):
        run(kernel, draws=1000, warmup=1000, num_chains=4)


def test_a_low_acceptance_rate_is_no_stall():
    moves = (np.random.default_rng(0).random(100_000) < 0.01).astype(float)
    assert not stuck_warnings([Stats(acceptance=moves)])
    moves[:6000] = 0
    assert stuck_warnings([Stats(acceptance=moves)])


@pytest.mark.parametrize("name", ["wall", "box"])
def test_no_chain_by_a_wall_loses_a_direction(name):
    """Warm-up hardly moves in one chain in a hundred, which must not flatten its preconditioner."""
    x = draws_of(run(Langevin(ONE_MODE[name].model), draws=500, warmup=1000, num_chains=150), "x")
    narrowest = torch.linalg.svdvals(x - x.mean(1, keepdim=True))[:, -1] / 500**0.5
    assert narrowest.min() > 0.7  # the truth is 1, and an ESS of 100 is off by about 0.07
