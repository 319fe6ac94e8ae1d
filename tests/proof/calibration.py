"""Simulation-based calibration (Talts et al., arXiv:1804.06788).

The rank of a prior draw among posterior draws, given data simulated from it, must be uniform. The
data have few outcomes, so one run for each outcome serves all the simulations that gave it.
"""

import warnings

import torch

from pyro_samplers import SamplingWarning
from tests.checks import assert_mean
from tests.proof import samplers
from tests.proof.effort import LONG, least_ess, sized
from tests.running import run


def assert_calibrated(make_kernel, with_count, backend, is_costly=False):
    native = backend == "native"
    trials = sized(1, 4 if native else 2)
    count = sized(6000, 50_000) if native else sized(90 if is_costly else 240, 4000)
    among = 7 if native or LONG else 1  # posterior draws for each simulation
    truths, successes = samplers.simulate(with_count, trials, count)
    for outcome in successes.unique():
        truth = {name: values[successes == outcome] for name, values in truths.items()}
        kernel = make_kernel(samplers.model, backend=backend, thinning="auto" if native else 1)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", SamplingWarning)  # the ranks are the judge here
            mcmc = run(
                kernel,
                *(with_count, trials, outcome),
                draws=among * len(truth["x"]),
                warmup=300 if native else sized(0, 100),
            )
        true, drawn = (_quantities(x, trials, outcome) for x in (truth, mcmc.get_samples()))
        # A simulation's draws lie far apart in the chain, and so are independent.
        _assert_uniform((drawn.unflatten(0, (among, -1)) < true).double().mean(0), among)


def _assert_uniform(ranks, among):
    """They are so for each outcome. Pooled, opposite faults would cancel."""
    centred, least = ranks[None] - 0.5, least_ess(len(ranks))
    assert_mean(centred, 0.0, "mean rank", least)
    if among > 1:
        assert_mean(centred.square(), (among + 2) / (12 * among), "variance of the ranks", least)


def _quantities(sites, trials, successes):
    """The likelihood's rank exposes a sampler that heeds the data too little (arXiv:2211.02383)."""
    scale, x = sites["scale"], sites["x"]
    columns = [scale, x, x.abs() / scale, samplers.log_likelihood(x, trials, successes)]
    if "k" in sites:
        columns.append(sites["k"] + torch.rand(len(x)))  # the noise breaks ties
    return torch.stack(columns, 1)
