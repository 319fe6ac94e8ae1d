"""The loops of NUTS build the trees that the recursive definition does, and halving is exact."""

import pytest
import torch

from pyro_samplers.compiler import Stream, call_each, run_compiled, scan_rows
from pyro_samplers.geometry import Diagonal
from pyro_samplers.transitions import NoUTurn, State, StepSize, scalar
from pyro_samplers.transitions.leapfrog import Dynamics
from tests.checks import Biased, assert_mean
from tests.transitions.test_leapfrog import NeverLooksBack, funnel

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


class NeverLookingBack(NoUTurn):
    """A planted fault: a halved step stands even if the way back would halve otherwise."""

    @property
    def dynamics(self):
        return NeverLooksBack(self.density, self.metric)


def funnel_draws(count):
    v, z = torch.randn(2, count, dtype=torch.float64)
    return torch.stack([2 * v, v.exp() * z], 1)


def on_the_funnel(kind=NoUTurn, max_splits=32):
    """Its step is unstable where x has a standard deviation under 0.6."""
    metric = Diagonal(torch.ones(2, dtype=torch.float64))
    return kind(funnel, metric, StepSize.fixed(1.2), 3, max_splits=scalar(max_splits))


def one_step(nuts, position):
    moved, state, stats = nuts.step(funnel(position))
    return nuts, (state.position, stats, moved.epsilon.value)


def from_each(nuts, starts):
    """The ends, the statistics and the next step sizes of one transition from each start."""
    return run_compiled(scan_rows, one_step, nuts, starts, stream=Stream(0))[1]


def assert_keeps_the_funnel(nuts):
    def features(positions):
        v, x = positions.T
        bounded = torch.stack([v / 2, x * (-v / 2).exp()], 1).tanh()
        return torch.cat([bounded, bounded.square()], 1)

    starts = funnel_draws(200_000)
    ends = from_each(nuts, starts)[0]
    assert (ends != starts).any(1)[starts[:, 0] < -3].double().mean() > 0.5, "the neck is frozen"
    assert_mean((features(ends) - features(starts))[None], 0.0, "change in the features")


def test_halved_steps_leave_a_funnel_invariant():
    assert_keeps_the_funnel(on_the_funnel())


def test_the_funnel_needs_halved_steps():
    with pytest.raises(AssertionError, match="the neck is frozen"):
        assert_keeps_the_funnel(on_the_funnel(max_splits=1))


def test_a_missing_check_of_the_way_back_is_caught():
    with pytest.raises(Biased):
        assert_keeps_the_funnel(on_the_funnel(NeverLookingBack))


def test_a_halved_step_counts_as_accepted_and_still_shortens_the_step_size():
    starts = funnel_draws(20_000)
    nuts = on_the_funnel()._replace(epsilon=StepSize.seeking(1.2, target=0.3))
    _, stats, epsilons = from_each(nuts, starts[starts[:, 0] < -3])
    assert stats.acceptance.mean() > 0.3
    assert epsilons.log().mean().exp() < 1.2
