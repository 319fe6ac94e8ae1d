"""Lone chains on densities with many peaks, and the cost of the search where there is one."""

import math

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

from pyro_samplers import MCMC, Langevin
from pyro_samplers.compiler import compile_function, repeat
from pyro_samplers.warmup.modes.peaks import Optimiser

RANDOM = np.random.default_rng(0)
TIMES, NOISE = torch.tensor(RANDOM.uniform(0, 300, 40)), torch.tensor(RANDOM.normal(size=40))


def normals(name, size, sd):
    return pyro.sample(name, dist.Normal(torch.zeros(size), sd).to_event(1))


def unknown_period(bystanders=1):
    period = pyro.sample("x", dist.Uniform(0.0, math.log(100))).exp()
    a, angles = normals("a", 2, 5.0), math.tau * TIMES / period
    normals("bystanders", bystanders, 3.0)
    mean, y = a[0] * angles.sin() + a[1] * angles.cos(), 3 * (math.tau * TIMES / 7.3 + 1).sin()
    pyro.sample("y", dist.Normal(mean, 1.0).to_event(1), obs=y + NOISE)


def harmonics():
    def wave(rate, a):
        return sum(a[k] * ((k + 1) * rate * TIMES / 5).cos() for k in range(3))

    mean = wave(pyro.sample("x", dist.LogNormal(0.0, 1.0)), normals("a", 3, 2.0))
    pyro.sample("y", dist.Normal(mean, 0.5).to_event(1), obs=wave(3.1, [1, 2, 1.5]) + NOISE / 2)


def lone_chain(model, *args, seed=0):
    pyro.set_rng_seed(seed)
    mcmc = MCMC(Langevin(model), 1000, disable_progbar=True)
    mcmc.run(*args)
    return mcmc.get_samples()["x"]


@pytest.mark.parametrize(
    ("model", "args", "truth"),
    [
        (unknown_period, (), math.log(7.3)),
        (unknown_period, (200,), math.log(7.3)),
        (harmonics, (), 3.1),
    ],
    ids=["period", "period in 200 dimensions", "harmonics"],
)
def test_lone_chains_find_one_narrow_peak_among_hundreds(model, args, truth):
    for seed in range(4):
        draws = lone_chain(model, *args, seed=seed)
        assert abs(draws.mean() - truth) < 4 * draws.std() < 0.05


def test_a_seed_repeats_a_long_search():
    assert torch.equal(lone_chain(unknown_period), lone_chain(unknown_period))


def test_lone_chains_climb_a_lattice_of_peaks():
    centre = torch.tensor([1.9, 1.5, -2.2, 1.8, 2.0, -1.9])

    def model():
        x = normals("x", 6, 3.0) - centre
        pyro.factor("rastrigin", 12 * (math.tau * x).cos().sum() - 8 * x.square().sum())

    for seed in range(4):
        assert (lone_chain(model, seed=seed).mean(0) - centre).abs().max() < 0.1


@pytest.mark.parametrize("skewed", [0, 300])
def test_an_unvisited_sign_among_many_coordinates_is_warned_of(skewed):
    def model():
        pyro.sample("y", dist.Normal(normals("x", 200, 30.0)[0].abs(), 0.1), obs=torch.tensor(2.0))
        if skewed:
            pyro.sample("rates", dist.Gamma(torch.full((skewed,), 2.0), 1.0).to_event(1))

    for seed in range(2):
        with pytest.warns(UserWarning, match="another mode"):
            lone_chain(model, seed=seed)


@pytest.mark.parametrize("groups", [8, 40])
def test_a_funnels_neck_is_no_mode(groups, recwarn):
    random = np.random.default_rng(groups)
    y = torch.tensor(random.normal(random.normal(1, 0.5, groups), 1, (4, groups))).float()

    def model():
        tau, sigma = pyro.sample("scales", dist.HalfNormal(torch.full((2,), 2.0)).to_event(1))
        effects = dist.Normal(normals("x", 1, 5.0).expand(groups), tau).to_event(1)
        pyro.sample(
            "y",
            dist.Normal(pyro.sample("effects", effects), sigma).to_event(1).expand([4]).to_event(1),
            obs=y,
        )

    for seed in range(12):
        lone_chain(model, seed=seed)
    assert not [warning for warning in recwarn if "another mode" in str(warning.message)]


def test_one_round_is_enough_for_one_peak(monkeypatch):
    counts, maximise = [], Optimiser.maximise
    monkeypatch.setattr(Optimiser, "maximise", lambda *a: counts.append(len(a[1])) or maximise(*a))
    lone_chain(lambda: normals("x", 5, 2.0))
    assert counts == [1 + 8]  # from the chain, and from the starts


def test_the_work_of_a_loop_counts_many_times():
    examples = torch.ones(100), torch.tensor(3.0)
    once = compile_function(lambda x, count: x.sin(), examples)
    looped = compile_function(lambda x, count: repeat(count, torch.sin, x), examples)
    assert looped.work > 100 * once.work


def beside_a_funnel(log_odds):
    y = torch.linspace(-1.8, 1.8, 20)
    x = pyro.sample("x", dist.Normal(0.0, 10.0))
    sides = dist.Normal(torch.tensor([-4.0, 4.0]), 0.3).log_prob(x)
    pyro.factor("sides", torch.logaddexp(sides[0], sides[1] + log_odds))
    mu, tau = pyro.sample("mu", dist.Normal(0.0, 5.0)), pyro.sample("tau", dist.HalfNormal(2.0))
    with pyro.plate("groups", len(y)):
        pyro.sample("y", dist.Normal(pyro.sample("theta", dist.Normal(mu, tau)), 1.0), obs=y)


def test_a_funnel_hides_no_other_mode(recwarn):
    warned = 0
    for seed in range(8):
        pyro.set_rng_seed(seed)
        mcmc = MCMC(Langevin(beside_a_funnel), 200, 1000, disable_progbar=True)
        mcmc.run(14.0)
        assert mcmc.get_samples()["x"].min() > 0
        recwarn.clear()
        mcmc.run(0.0)
        warned += any("another mode" in str(warning.message) for warning in recwarn)
    assert warned >= 6  # a search misses it about once in twenty
