"""The loops of NUTS build the trees that the recursive definition does."""

import pytest
import torch

from pyro_samplers.compiler import Stream, call_each, run_compiled
from pyro_samplers.geometry import Diagonal
from pyro_samplers.transitions import NoUTurn, State, StepSize, scalar
from pyro_samplers.transitions.leapfrog import Dynamics

DEPTH = 5
PRECISIONS = torch.tensor([1.0, 0.6, 9.0], dtype=torch.float64)
METRIC = Diagonal(torch.ones_like(PRECISIONS))


def gaussian(x):
    return State(x, -(PRECISIONS * x**2).sum() / 2, -PRECISIONS * x, x, 0 * x[0])


def subtree(nuts, position, momentum, size):
    start = Dynamics(gaussian, METRIC).at(gaussian(position), momentum)
    tree, _ = nuts._subtree(start, size, start.energy(), None)
    return tree.steps, tree.is_over, tree.log_weight


def by_recursion(nuts, position, momentum, size):
    dynamics = Dynamics(gaussian, METRIC)
    points = [dynamics.at(gaussian(position), momentum)]

    def turns(run):
        total = sum(run)
        return bool(run[0] @ total <= 0 or run[-1] @ total <= 0)

    def build(size):
        """The momenta of the next points, or None if any part of them turns."""
        if size == 1:
            points.append(dynamics.step(points[-1], nuts.epsilon.value))
            return [points[-1].momentum]
        if not ((left := build(size // 2)) and (right := build(size // 2))):
            return None
        runs = left + right, left + right[:1], left[-1:] + right
        return None if any(map(turns, runs)) else left + right

    is_over = build(int(size)) is None
    errors = torch.stack([point.energy() - points[0].energy() for point in points[1:]])
    return scalar(len(errors)), torch.tensor(is_over), (-errors).logsumexp(0)


WAYS = {
    "eager": lambda calls: [subtree(*args) for args in calls],
    "native": lambda calls: [run_compiled(subtree, *args, stream=Stream(0)) for args in calls],
    "batch": lambda calls: call_each(subtree, calls, torch.device("cpu")),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_subtree_stops_where_the_recursion_does(way):
    calls = [
        (
            NoUTurn(gaussian, METRIC, StepSize.fixed(epsilon), DEPTH + 1),
            *torch.randn(2, 3, dtype=torch.float64),
            scalar(2**depth),
        )
        for epsilon in (0.03, 0.1, 0.2, 0.3, 0.45, 0.6)
        for depth in range(DEPTH + 1)
    ]
    expected = [by_recursion(*args) for args in calls]
    torch.testing.assert_close(WAYS[way](calls), expected)
    assert any(steps < args[-1] for (steps, _, _), args in zip(expected, calls, strict=True))
    assert any(steps == 2**DEPTH and not is_over for steps, is_over, _ in expected)
