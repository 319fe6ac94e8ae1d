"""Users' code is recorded again for each run, and the package's own only once."""

from typing import NamedTuple

import pyro
import pyro.distributions as dist
import pytest
import torch

from pyro_samplers import SIR, Kernel, Langevin, MetropolisHastings
from pyro_samplers.compiler import Stream, native, run_compiled
from pyro_samplers.transitions import Density, Stats
from pyro_samplers.transitions.state import ONE
from tests.running import draws_of, run

from .agreement import assert_same, normals

SETTINGS = {"place": 0.0}


def model():
    pyro.sample("x", dist.Normal(0.0, 1.0))


class Jump(NamedTuple):
    density: Density

    def step(self, state):
        position = torch.full_like(state.position, SETTINGS["place"])
        return self, self.density(position), Stats(ONE, ONE, ONE)


class Jumper(Kernel):
    def transition(self, plan):
        return Jump(plan.density)


@pytest.mark.filterwarnings("ignore")
def test_a_users_transition_sees_a_global_change_between_runs(monkeypatch):
    for place in (0.5, -1.5):
        monkeypatch.setitem(SETTINGS, "place", place)
        mcmc = run(Jumper(model, backend="native", thinning=1), draws=5, warmup=0)
        assert (draws_of(mcmc, "x") == place).all()


def test_a_function_is_recorded_again_for_each_stream(monkeypatch):
    def shifted(x):
        return x + SETTINGS["place"]

    for place in (0.5, -1.5):
        monkeypatch.setitem(SETTINGS, "place", place)
        assert_same(run_compiled(shifted, normals(3), stream=Stream(0)), normals(3) + place)


@pytest.mark.parametrize("kernel", [Langevin, MetropolisHastings, SIR])
def test_the_packages_transitions_are_recorded_once(monkeypatch, kernel):
    def fail(*args):
        raise AssertionError("It was taken for a user's code.")

    monkeypatch.setattr(native, "compile_function", fail)  # as `run_compiled` calls it
    run(kernel(model, backend="native"), draws=200, warmup=200)
