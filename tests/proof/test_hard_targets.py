"""Default ``Langevin`` gets the quantiles right where NUTS struggles."""

import pytest
import torch

from benchmarks.hard_targets import ONE_MODE, PROBABILITIES
from pyro_samplers import Langevin
from tests.checks import assert_probability
from tests.proof.effort import sized
from tests.running import draws_of, run


@pytest.mark.parametrize("name", ONE_MODE)
@pytest.mark.parametrize("seed", range(sized(1, 10)))
def test_quantiles(name, seed):
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(seed)
    model, quantile = ONE_MODE[name]
    mcmc = run(Langevin(model), draws=sized(1000, 10_000), warmup=1000, num_chains=4)
    first = draws_of(mcmc, "v").reshape(4, mcmc.num_samples, -1)[..., 0]
    for probability in PROBABILITIES:
        assert_probability(first < quantile(probability), probability)
