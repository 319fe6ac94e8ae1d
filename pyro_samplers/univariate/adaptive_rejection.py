"""Adaptive rejection sampling (Gilks and Wild, Applied Statistics 41, 1992)."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import options
from .bounds import checked_bounds, inner_point
from .envelope import Envelope, NotLogConcave

_MOST_SLACK = 3.0  # of the envelope's peak over the best value, before any draw is tried
_LARGEST_BATCH = 1 << 16
_MOST_IDLE_ROUNDS = 1000


def adaptive_rejection_sample(
    log_density: Callable[[float], Any],
    num_samples: int = 1,
    *,
    low: float = -math.inf,
    high: float = math.inf,
    start: float | None = None,
) -> Tensor:
    """Draw exactly and independently from a log-concave density on the interval (low, high).

    Each evaluation tightens an envelope, so n draws cost about n^(1/3) of them. No derivative is
    needed. Random numbers come from torch's global generator.

    Args:
        log_density: From one Python float to the log density, up to a constant. It may be minus
            infinity, and is never called at or beyond a bound.
        start: A point of positive density, best near the mode. In a Gibbs step, the current value.

    Returns:
        A float64 tensor of shape ``(num_samples,)``.

    Raises:
        NotLogConcave: If the values seen prove that the density is not log-concave.
    """
    options.function("log_density", log_density)
    count = options.count("num_samples", num_samples)
    known = _Values(log_density, *checked_bounds(low, high))
    known.bracket(known.first_point(start))
    envelope = known.zoom()
    if count > 1:  # many draws deserve a look for a second mode
        known.probe(doublings=min(3 * count.bit_length(), 30))
    draws: list[np.ndarray] = []
    done = idle = 0
    while done < count:
        envelope = known.envelope() if draws else envelope
        draws.append(_accepted(known, envelope, min(1 + done, count - done, _LARGEST_BATCH)))
        done, idle = done + len(draws[-1]), 0 if len(draws[-1]) else idle + 1
        if idle > _MOST_IDLE_ROUNDS:
            raise ValueError("The density is too narrow for float64. Shift or scale its argument.")
    return torch.from_numpy(np.concatenate(draws))


def _accepted(known: _Values, envelope: Envelope, trials: int) -> np.ndarray:
    pick, place, test = torch.rand(3, trials, dtype=torch.float64, device="cpu").numpy()
    points, ceilings = envelope.draw(pick, place)
    needed = ceilings + np.log1p(-test)
    accepted = needed <= np.interp(points, *known.arrays(), left=-math.inf, right=-math.inf)
    for row in np.flatnonzero(~accepted):
        accepted[row] = needed[row] <= known.at(float(points[row]))
    return points[accepted]


class _Values:
    """The finite values seen so far. A point of zero density moves a bound inwards."""

    def __init__(self, function: Callable[[float], Any], low: float, high: float) -> None:
        self._function, self._domain = function, (low, high)
        self.low, self.high = low, high
        self._seen: dict[float, float] = {}

    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        x, h = np.array(sorted(self._seen.items())).T
        return x, h

    def envelope(self) -> Envelope:
        return Envelope.over(*self.arrays(), self.low, self.high)

    def at(self, x: float) -> float:
        value = self._evaluate(x) if self.low < x < self.high else -math.inf
        if value > -math.inf:
            self._seen[x] = value
        elif self._seen and x < min(self._seen):
            self.low = max(self.low, x)
        elif self._seen and x > max(self._seen):
            self.high = min(self.high, x)
        elif self._seen:
            raise NotLogConcave.near(x)
        return value

    def _evaluate(self, x: float) -> float:
        try:
            value = float(self._function(x))
        except OverflowError:
            return -math.inf
        if not value < math.inf:
            raise ValueError(
                f"log_density({x:.6g}) is {value}. Return -inf outside the support, or give low "
                "and high."
            )
        return value

    def first_point(self, start: float | None) -> float:
        if start is not None and not self.low <= float(start) <= self.high:
            raise ValueError(f"start={start} is not between {self.low} and {self.high}.")
        for x in _scattered(start, self.low, self.high):
            if self.at(x) > -math.inf:
                return x
        raise ValueError("The density is zero wherever it was tried. Give a start where it is not.")

    def bracket(self, start: float) -> None:
        """Step out on each side until the density falls or ends."""
        for side in -1.0, 1.0:
            x, step = start, side * max(1.0, 1e-6 * abs(start))
            while self.at(x + step) > self._seen[x] - 0.1:
                x, step = x + step, 2 * step
                if abs(x) > 1e100:
                    raise ValueError(
                        f"The density does not fall off towards {side * math.inf}, so it has no "
                        "finite mass. Give low or high."
                    )

    def zoom(self) -> Envelope:
        """Bisect until the envelope is near the density at its peak."""
        while True:
            x, h = self.arrays()
            edges = np.concatenate([[self.low], x, [self.high]])
            if len(x) < 3:
                gap = np.nan_to_num(np.diff(edges), posinf=0.0).argmax()
            else:
                envelope = Envelope.over(x, h, self.low, self.high)
                piece = envelope.peak.argmax()
                if envelope.peak[piece] <= h.max() + _MOST_SLACK:
                    return envelope
                middle = envelope.anchor[piece] + envelope.side[piece] * envelope.width[piece] / 2
                gap = np.searchsorted(x, middle)
            split = float(edges[gap] / 2 + edges[gap + 1] / 2)
            if not edges[gap] < split < edges[gap + 1]:
                raise ValueError(
                    f"The density is too narrow for float64 near {split:.6g}. Shift or rescale "
                    "its argument."
                )
            self.at(split)

    def probe(self, doublings: int) -> None:
        """Check concavity far out in the tails, where draws would seldom look."""
        x, h = self.arrays()
        mode = x[h.argmax()]
        unit = np.abs(x[x != mode] - mode).min()
        offsets = unit * 1.1 * np.sqrt(2) ** np.arange(-4, 2 * doublings)
        seen = dict(self._seen)
        for point in map(float, np.concatenate([mode - offsets, mode + offsets])):
            if self._domain[0] < point < self._domain[1]:
                # Its author may not have meant the function for points so far out.
                with contextlib.suppress(ValueError, ArithmeticError), np.errstate(all="ignore"):
                    seen[point] = self._evaluate(point)
        x, h = np.array(sorted(seen.items())).T
        finite = np.flatnonzero(h > -math.inf)
        if (holes := np.diff(finite) > 1).any():
            raise NotLogConcave.near(x[finite[holes.argmax()] + 1])
        # Just before a density underflows, its logarithm has lost its digits.
        exact = finite[(h[finite] > -700) | (h[finite] < -750) | (h[finite] > h.max() - 100)]
        Envelope.over(x[exact], h[exact], x[0], x[-1])


def _scattered(start: float | None, low: float, high: float) -> Iterator[float]:
    if start is not None:
        yield float(start)
    yield (centre := inner_point(low, high))
    if math.isfinite(high - low):
        for depth in range(2, 11):
            yield from (low + (high - low) * odd / 2**depth for odd in range(1, 2**depth, 2))
    for power in range(400):
        for offset in 1.1**power, 1.1**-power:
            yield from (centre + offset, centre - offset)
