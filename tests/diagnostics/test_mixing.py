"""Every coordinate is watched, and advice fits the kernel."""

import re

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy.signal import lfilter

from pyro_samplers import Gibbs, Langevin, MetropolisHastings, SamplingWarning
from pyro_samplers.chains.history import History
from pyro_samplers.diagnostics.mixing import mixing_warnings
from pyro_samplers.proposals import RandomWalk
from pyro_samplers.target import Layout
from tests.chains.test_history import trace_of
from tests.running import each_driver, run, standard_normal


def judged(draws):
    """The concerns about draws (chain, draw, column), of which the last column is the site 'z'."""
    shapes = {"x": torch.Size([draws.shape[2] - 1]), "z": torch.Size()}
    layout = Layout(shapes, dict.fromkeys(shapes, torch.float64), torch.device("cpu"))
    histories = [History.empty(layout).added(trace_of(chain)) for chain in draws]
    return " ".join(mixing_warnings(histories, draws.shape[1], (), "Tempered"))


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, dtype=np.float32)


@pytest.mark.parametrize("chains", [1, 2])
@pytest.mark.parametrize("count, size", [(1000, 1000), (200, 20_000)])
def test_one_coordinate_with_two_modes_among_many(chains, count, size):
    draws = noise(chains, count, size)
    assert not judged(draws)
    draws.reshape(-1, size)[chains * count // 2 :, 777] += 10
    assert re.match(r"R-hat is about (1.8|2.1). at 'x':", judged(draws))


def test_a_slow_small_site_is_seen_beside_a_large_one():
    draws = noise(2, 1000, 4000)
    draws[..., -1] = lfilter([1], [1, -0.92], draws[..., -1])
    assert "effective sample size is about" in judged(draws).partition("at 'z'. Draw more")[0]
    assert "'x'" not in judged(draws)


def test_a_sticky_tail_is_seen_where_the_bulk_mixes():
    draws = noise(4, 1000, 2)
    draws[:, 200:300, -1] *= 100
    assert "in the tails at 'z'" in judged(draws)


def group_means():
    means = pyro.sample("means", dist.Normal(torch.zeros(1000), 3.0).to_event(1))
    pyro.sample("y", dist.Normal(means[1].abs(), 0.1), obs=torch.tensor(2.0))
    pyro.sample("other", dist.Normal(0.0, 1.0))


def test_a_site_that_is_not_saved_is_watched():
    starts = {"means": torch.zeros(2, 1000), "other": torch.zeros(2)}
    starts["means"][:, 1] = torch.tensor([-2.0, 2.0])
    options = {"num_chains": 2, "initial_params": starts, "save_params": ["other"]}
    with pytest.warns(SamplingWarning, match="R-hat is about 1.8. at 'means'"):
        run(Langevin(group_means), draws=300, **options)


@each_driver
def test_a_lone_chain_is_told_of_a_second_mode_in_one_coordinate(driver):
    with pytest.warns(SamplingWarning, match="another mode of comparable mass"):
        run(Langevin(group_means), draws=100, driver=driver)


def crawling(kernel_class):
    step = {"step_size": 1e-8, "adapt_step_size": False, "num_steps": 1}
    slow = Langevin(standard_normal, **step)
    return slow if kernel_class is Langevin else Gibbs(standard_normal, blocks={"x": slow})


def untraced():
    x = pyro.sample("x", dist.Normal(0.0, 1.0))
    pyro.factor("hidden", -x.detach().square())


@each_driver
@pytest.mark.parametrize(
    "kernel, advice",
    [
        (crawling(Langevin), "reparameterise"),
        (crawling(Gibbs), "reparameterise"),
        (MetropolisHastings(untraced, proposal=RandomWalk(1e-4)), "reparameterise"),
        (MetropolisHastings(standard_normal, proposal=RandomWalk(1e-4)), "use Langevin"),
    ],
    ids=["langevin", "block", "no gradient", "walk"],
)
def test_langevin_is_advised_only_where_it_is_new_and_possible(driver, kernel, advice):
    with pytest.warns(SamplingWarning, match=f"larger thinning, or {advice}.$"):
        run(kernel, draws=50, warmup=100, driver=driver)
