import sys

import pyro
import pyro.distributions as dist
import pytest
import torch
import zuko
from scipy import stats

from benchmarks import flow_runs
from benchmarks.flow_runs import evaluations_per_effective_draw
from models import banana
from pyro_samplers import SIR, MetropolisHastings, Tempered
from pyro_samplers.proposals import Fitted, Flow
from pyro_samplers.transitions.flow import FlowProposal
from tests.checks import Biased, assert_posterior, assert_probability
from tests.running import MEAN_AND_RATE, Y, draws_of, mean_and_rate, run, standard_normal


def small(size):
    return zuko.flows.MAF(size, transforms=1, hidden_features=(4,))


def textbook(model, proposal, warmup=1000, **options):
    kernel = MetropolisHastings(model, proposal=proposal, thinning=1)
    return run(kernel, draws=20_000, warmup=warmup, **options)


def test_it_needs_a_fifth_of_the_evaluations_on_the_banana():
    mcmc = textbook(banana.model, Flow())
    student = textbook(banana.model, Fitted(), num_chains=16)
    assert_posterior(mcmc, banana.answer())
    assert mcmc.kernel.backend == "native"
    assert 5 * evaluations_per_effective_draw(mcmc) < evaluations_per_effective_draw(student)


def test_it_finds_and_weighs_modes_and_beats_a_student_that_is_told_of_them():
    mcmc = textbook(flow_runs.four_modes, Flow(), warmup=400)
    student = textbook(flow_runs.four_modes, flow_runs.spanning_student())
    nearest = (draws_of(mcmc, "x")[..., None, :] - flow_runs.CENTRES).norm(dim=-1).argmin(-1)
    for mode, weight in enumerate(flow_runs.WEIGHTS.tolist()):
        assert_probability(nearest == mode, weight)
    assert 5 * evaluations_per_effective_draw(mcmc) < evaluations_per_effective_draw(student)


@pytest.mark.parametrize("kernel_class", [MetropolisHastings, SIR])
def test_a_barely_trained_flow_is_exact(kernel_class):
    kernel = kernel_class(mean_and_rate, proposal=Flow(small))
    assert_posterior(run(kernel, Y, warmup=60), MEAN_AND_RATE)


@pytest.mark.parametrize("kernel_class", [MetropolisHastings, SIR])
def test_a_periodic_flow_is_exact(kernel_class):
    def periodic(size):
        return zuko.flows.NCSF(size, transforms=1)

    kernel = kernel_class(lambda: pyro.sample("x", dist.StudentT(4.0)), proposal=Flow(periodic))
    draws = draws_of(run(kernel, draws=30_000, warmup=60), "x")
    assert_probability(draws.abs() > 5, 2 * stats.t(4).sf(5))


def test_the_default_flow_is_of_use_after_a_short_warm_up():
    mcmc = run(MetropolisHastings(standard_normal, proposal=Flow()), draws=500, warmup=10)
    assert mcmc.diagnostics()["acceptance rate"]["chain 0"] > 0.5


def test_a_wrong_flow_density_would_be_seen(monkeypatch):
    right = FlowProposal.log_prob
    monkeypatch.setattr(FlowProposal, "log_prob", lambda *args: right(*args) / 2)
    kernel = MetropolisHastings(mean_and_rate, proposal=Flow(zuko.flows.MAF), thinning=1)
    with pytest.raises(Biased):
        assert_posterior(run(kernel, Y, warmup=60), MEAN_AND_RATE)


def test_it_moves_one_coordinate_beside_a_discrete_site():
    def model():
        heads = pyro.sample("heads", dist.Bernoulli(0.5))
        pyro.sample("x", dist.Normal(2 * heads, 1.0))

    mcmc = run(MetropolisHastings(model, proposal=Flow(small)), warmup=60)
    assert_posterior(mcmc, {"x": (1.0, 2**0.5)})


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_checkpoint_continues_with_the_frozen_flow(tmp_path):
    def draws(count, **options):
        pyro.set_rng_seed(1)
        kernel = MetropolisHastings(banana.model, proposal=Flow(small), thinning=1)
        with torch.no_grad():
            return draws_of(run(kernel, draws=count, warmup=4, **options), "x")

    draws(10, checkpoint=tmp_path / "run")
    assert torch.equal(draws(30, checkpoint=tmp_path / "run"), draws(30))


def test_bad_input_names_the_cause(monkeypatch):
    with pytest.raises(ValueError, match="trained already"):
        Flow(small(2))
    with pytest.raises(ValueError, match="must return a zuko"):
        run(SIR(standard_normal, proposal=Flow(torch.zeros)))
    with pytest.raises(ValueError, match="without Tempered"):
        run(Tempered(SIR(standard_normal, proposal=Flow(small))))
    monkeypatch.setitem(sys.modules, "zuko", None)
    with pytest.raises(ImportError, match="pip install zuko"):
        Flow()
