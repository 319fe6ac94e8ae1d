"""A trajectory with halved steps, followed by a flip of the momentum, is its own inverse."""

import math

import pytest
import torch

from pyro_samplers.compiler import Stream, run_compiled
from pyro_samplers.geometry import Diagonal
from pyro_samplers.transitions import State, leapfrog, scalar
from pyro_samplers.transitions.leapfrog import Dynamics

EPSILON, STEPS, MAX_STEPS = scalar(0.7), scalar(3), scalar(96)
METRIC = Diagonal(torch.tensor([1.3, 0.8], dtype=torch.float64))


def funnel(position):
    v, x = position
    energy = x**2 * (-v).exp() / 2
    gradient = torch.stack([energy - v / 4 - 0.5, -x * (-v).exp()])
    return State(position, -(v**2) / 8 - v / 2 - energy, gradient, position, 0 * v)


def move(kind, position, momentum):
    dynamics = kind(funnel, METRIC, scalar(0.6))
    start = dynamics.at(funnel(position), momentum)
    return dynamics.with_step_halving(start, EPSILON, STEPS, MAX_STEPS)


def natively(*args):
    return run_compiled(move, *args, stream=Stream(0))


def starts():
    """A grid from the neck to the mouth, with momenta all round a circle."""
    for index, v in enumerate(torch.linspace(-5, 2, 60, dtype=torch.float64)):
        x = (v / 2).exp() * (index % 5 - 2) * 0.8
        yield torch.stack([v, x]), 1.5 * v.new_tensor([math.cos(index), math.sin(index)])


def assert_involution(call, kind):
    splits_seen = set()
    for position, momentum in starts():
        there, splits = call(kind, position, momentum)
        if there.log_ratio > -leapfrog.DIVERGENT_ENERGY:  # else the move is never accepted
            back, splits_back = call(kind, there.end.point.position, -there.end.momentum)
            assert splits_back == splits, "the way back takes other steps"
            found = back.end.point.position, -back.end.momentum, -back.log_ratio
            torch.testing.assert_close(found, (position, momentum, there.log_ratio))
            splits_seen.add(int(splits))
    assert {1, 2, 4, 8} <= splits_seen


@pytest.mark.parametrize("call", [move, natively])
def test_a_refined_trajectory_is_its_own_inverse(call):
    assert_involution(call, Dynamics)


class NeverLooksBack(Dynamics):
    """Accepts the first step that suits the way there, whatever the way back would take."""

    def with_step_halving(self, start, *args):
        there, splits = super().with_step_halving(start, *args)
        return there._replace(log_ratio=start.energy() - there.end.energy()), splits


@pytest.mark.parametrize("call", [move, natively])
def test_a_missing_check_of_the_way_back_is_caught(call):
    with pytest.raises(AssertionError, match="the way back takes other steps"):
        assert_involution(call, NeverLooksBack)


@pytest.mark.parametrize("epsilon", [0.1, 0.9, 2.0])
def test_steps_that_know_a_gaussians_curvature_conserve_its_energy(epsilon):
    def gaussian(x):
        white = (x - 5) / METRIC.scale
        return State(x, -1.5 * white @ white / 2, -1.5 * white / METRIC.scale, x, scalar(0))

    def trajectory(curvature):
        start, momentum = gaussian(METRIC.scale + 4), METRIC.scale - 2
        dynamics = Dynamics(gaussian, METRIC, scalar(curvature))
        return dynamics.leapfrog(
            dynamics.at(start, momentum), scalar(epsilon), scalar(7), scalar(1e-9)
        )

    assert trajectory(1.5).log_ratio == pytest.approx(0, abs=1e-12)
    assert trajectory(1.5).evaluations == 7
    assert trajectory(0).log_ratio.abs() > 1e-5
