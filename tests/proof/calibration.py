"""Simulation-based calibration (Talts et al., arXiv:1804.06788).

The rank of a prior draw among posterior draws, given data simulated from it, must be uniform. The
data have few outcomes, so one run for each outcome serves all the simulations that gave it.
"""

import warnings

import torch

from pyro_samplers import SamplingWarning
from pyro_samplers.compiler import map_leaves
from pyro_samplers.transitions import step_batch
from tests.checks import assert_mean
from tests.proof import samplers
from tests.proof.effort import least_ess, sized
from tests.proof.ways import WARM_UP, Batched, warmed_up
from tests.running import run

DRAWS_TO_PART = 8  # after so many, copies of one chain are independent


def assert_calibrated(make_kernel, with_count, way, is_costly=False):
    trials = sized(1, 4) if way == "native" else 1
    count = {
        "native": sized(6000, 50_000),
        "batch": 2000 if is_costly else 4000,
        "torch": sized(1, 4) * (90 if is_costly else 240),
    }[way]
    among = 1 if way == "torch" else 7  # posterior draws for each simulation
    draw = _from_copies if way == "batch" else _from_one_run
    truths, successes = samplers.simulate(with_count, trials, count)
    for outcome in successes.unique():
        truth = {name: values[successes == outcome] for name, values in truths.items()}
        draws = draw(make_kernel, (with_count, trials, outcome), way, among * len(truth["x"]))
        true, drawn = (_quantities(x, trials, outcome) for x in (truth, draws))
        # A simulation's draws lie far apart in the chain, and so are independent.
        _assert_uniform((drawn.unflatten(0, (among, -1)) < true).double().mean(0), among)


def _from_one_run(make_kernel, args, backend, count):
    thinning = "auto" if backend == "native" else 1
    kernel = make_kernel(samplers.model, backend=backend, thinning=thinning)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", SamplingWarning)  # the ranks are the judge here
        return run(kernel, *args, draws=count, warmup=WARM_UP[backend]).get_samples()


def _from_copies(make_kernel, args, way, count):
    """One chain warms up. Copies of it go on as a batch, and each gives one draw."""
    plan, chain, runner = warmed_up(make_kernel, args, way, thinning="auto")
    copies = map_leaves(lambda leaf: leaf.expand(count, *leaf.shape), chain.state)
    steps = DRAWS_TO_PART * chain.thinning
    states, _ = runner.call(step_batch, Batched(chain.transition), copies, steps)
    return plan.target.constrained.unpack(states.values)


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
