"""The discrete examples, whose exact answers owe nothing to Pyro, under the default kernels."""

import numpy as np
import pyro
import pytest
import torch

from benchmarks import scoring
from benchmarks.discrete.data import DATA
from benchmarks.discrete.pyro_models import answer, judged
from models import DISCRETE_EXAMPLES
from pyro_samplers import SIR, Gibbs, Langevin, MetropolisHastings
from tests.checks import Biased, assert_moments
from tests.running import run


def draws_from(kernel_class, name, model=None):
    example = DISCRETE_EXAMPLES[name]
    kernel = kernel_class(model or example.model, backend="native")
    samples = run(kernel, *example.data(), draws=1500).get_samples(group_by_chain=True)
    return judged(name, {site: x.numpy() for site, x in samples.items()})


def assert_right(draws, moments):
    for site, (mean, sd) in moments.items():
        assert_moments(draws[site], mean, sd, site)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("kernel_class", "name"),
    [
        *[(Gibbs, name) for name in DISCRETE_EXAMPLES],
        (Langevin, "spike_and_slab"),
        (MetropolisHastings, "capture_recapture"),
        (SIR, "change_point"),
    ],
)
def test_draws_match_the_answer(kernel_class, name):
    assert_right(*draws_from(kernel_class, name))


def test_a_wrong_model_is_noticed_here_and_by_the_benchmark():
    tempered = pyro.poutine.scale(DISCRETE_EXAMPLES["change_point"].model, 0.6)
    draws, moments = draws_from(Gibbs, "change_point", tempered)
    with pytest.raises(Biased):
        assert_right(draws, moments)
    assert scoring.worst_error(draws, scoring.exact_reference(draws, moments)) > scoring.MAX_Z


def test_the_noise_of_a_large_plate_does_not_prolong_warm_up():
    example = DISCRETE_EXAMPLES["assignments"]
    mcmc = run(Gibbs(example.model), *example.data(), draws=10, warmup=1000)
    made = [chain.warmup.draws_made for chain in mcmc._chains.states]
    assert sum(made) < 2500  # the initial windows alone may take 8,000


@pytest.mark.parametrize("name", DISCRETE_EXAMPLES)
def test_answer_covers_every_latent(name):
    torch.set_default_dtype(torch.float64)
    example = DISCRETE_EXAMPLES[name]
    with pyro.validation_enabled(False):  # the prior's population may be too small for the catch
        trace = pyro.poutine.trace(example.model).get_trace(*example.data())
    trace = pyro.poutine.util.prune_subsample_sites(trace)
    shapes = {site: trace.nodes[site]["value"].shape for site in trace.stochastic_nodes}
    assert shapes == {site: np.shape(mean) for site, (mean, _) in answer(name).items()}


@pytest.mark.parametrize("name", DATA)
def test_the_peers_get_the_same_data(name):
    for theirs, ours in zip(DATA[name](), DISCRETE_EXAMPLES[name].simulate(), strict=True):
        np.testing.assert_array_equal(theirs, ours)
