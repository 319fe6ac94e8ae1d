"""What the tests of runs in several parts share."""

import pyro
import torch

from tests.running import run


def seeded(kernel, *args, seed=1, **options):
    pyro.set_rng_seed(seed)
    return run(kernel, *args, **{"warmup": 100, "num_chains": 2} | options)


def assert_same_run(first, second):
    """The draws, and the statistics of each, bit for bit."""

    def contents(mcmc):
        stats = [report["sample stats"] for report in mcmc._diagnostics]
        return mcmc.get_samples(group_by_chain=True), stats

    torch.testing.assert_close(contents(first), contents(second), rtol=0, atol=0)
