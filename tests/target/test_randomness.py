"""A density that draws is refused however seldom that shows, and a seeded one is sampled."""

import random
import threading

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

from pyro_samplers import Langevin, MetropolisHastings, ModelError
from pyro_samplers.proposals import Prior
from pyro_samplers.target import ModelTarget, PotentialTarget
from tests.checks import assert_moments
from tests.running import draws_of, each_backend, run
from tests.target.models import observing

NUMPY, PYTHON, TORCH = np.random.default_rng(0), random.Random(0), torch.Generator()


class Simulator:
    def __init__(self):
        self.state = np.random.RandomState(0)

    def draw(self):
        return self.state.rand()


SOURCES = {
    "numpy": np.random.rand,
    "python": random.random,
    "torch": lambda: torch.rand(()),
    "torch to python": lambda: torch.rand(()).item(),
    "torch to a list": lambda: torch.rand(1).tolist()[0],
    "fresh python": lambda: random.Random().random(),
    "own numpy": lambda: NUMPY.random(),
    "own python": PYTHON.random,
    "own torch": lambda: torch.rand((), generator=TORCH),
    "attribute": Simulator().draw,
    "fresh": lambda: np.random.default_rng().random(),
}


def shifted_by(shift):
    return observing(lambda x: dist.Normal(x + shift(), 1.0), torch.tensor(0.0))


@pytest.mark.parametrize("draw", SOURCES.values(), ids=SOURCES)
def test_a_rare_draw_is_refused(draw):
    with pytest.raises(ModelError, match="draws random numbers"):
        ModelTarget(shifted_by(lambda: draw() < 1e-9))
    with pytest.raises(ModelError, match="draws random numbers"):
        PotentialTarget(lambda at: at["x"] ** 2 + (draw() < 1e-9), {"x": 0.0})


def reseeded():
    pyro.set_rng_seed(0)
    return torch.randn(()) + np.random.rand()


def forked():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        return torch.randn(())


def parameter():
    return pyro.param("weight", torch.randn(()))


@each_backend
@pytest.mark.parametrize("shift", [reseeded, forked, parameter])
def test_draws_that_repeat_or_have_no_effect_are_allowed(shift, backend):
    mean = -float(shift().detach()) / 2
    kernel = MetropolisHastings(shifted_by(shift), proposal=Prior(), backend=backend, thinning=1)
    assert_moments(draws_of(run(kernel, draws=600, warmup=0), "x"), mean, 0.5**0.5)


def test_a_model_may_return_simulated_data():
    def model():
        return dist.VonMises(pyro.sample("x", dist.Normal(0.0, 1.0)), 1.0).sample()

    assert list(ModelTarget(model).constrained.shapes) == ["x"]


def test_a_model_that_reseeds_leaves_the_chains_apart():
    draws = draws_of(run(Langevin(shifted_by(reseeded)), draws=200, num_chains=3), "x")
    assert len(draws[:, -1].unique()) == 3


def test_the_draws_of_another_thread_are_not_the_models():
    done = threading.Event()

    def draw():
        while not done.wait(1e-4):
            np.random.rand(), random.random(), torch.rand(())

    thread = threading.Thread(target=draw)
    thread.start()
    try:
        target = ModelTarget(shifted_by(lambda: done.wait(0.003)))
    finally:
        done.set()
        thread.join()
    assert list(target.constrained.shapes) == ["x"]
