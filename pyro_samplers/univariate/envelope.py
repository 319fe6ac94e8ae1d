"""Piecewise linear bounds on a concave function, from its values alone.

A chord lies below the function between its ends and above it beyond them (Gilks, Bayesian
Statistics 4, 1992).
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

_NEGLIGIBLE = 1e-3  # in log density


class NotLogConcave(ValueError):
    """The error of adaptive rejection when it meets values that no log-concave density has."""

    @staticmethod
    def near(x: float) -> NotLogConcave:
        return NotLogConcave(
            f"The density is not log-concave near {x:.6g}, so adaptive rejection cannot sample it. "
            "Use InverseCDF, or a Markov kernel such as MetropolisHastings."
        )


class Envelope(NamedTuple):
    """An upper bound in pieces, each falling from its ``peak`` over ``width`` towards ``side``."""

    anchor: np.ndarray
    side: np.ndarray
    width: np.ndarray
    peak: np.ndarray
    decay: np.ndarray

    @staticmethod
    def over(x: np.ndarray, h: np.ndarray, low: float, high: float) -> Envelope:
        """Build the envelope of a function with values ``h`` at three or more increasing ``x``."""
        gaps = np.diff(x)
        slope = np.diff(h) / gaps
        _check_concave(x, h, gaps, slope)
        # Between two points the chord from the left is the lower up to where the two cross.
        rise, fall = np.maximum(slope[:-2] - slope[1:-1], 0), np.maximum(slope[1:-1] - slope[2:], 0)
        share = np.concatenate([[0.0], fall / np.maximum(rise + fall, 1e-300), [1.0]])
        start = np.concatenate([x[:1], x[-1:], x[1:-1], x[1:-1]])
        height = np.concatenate([h[:1], h[-1:], h[1:-1], h[1:-1]])
        reach = np.concatenate(
            [[low - x[0], high - x[-1]], (share * gaps)[1:], ((share - 1) * gaps)[:-1]]
        )
        slopes = np.concatenate([slope[:1], slope[-1:], slope[:-1], slope[1:]])
        side = np.sign(reach)
        climbs = slopes * side > 0
        climb = np.where(climbs, reach, 0.0)
        side = np.where(climbs, -side, side)
        peak = height + slopes * climb
        return Envelope(start + climb, side, np.abs(reach), peak, np.abs(slopes) + 1e-300)

    def draw(self, pick: np.ndarray, place: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Turn two rows of uniforms into points, and the bound at each."""
        # A flat piece is given a fall too small to matter, and too large to underflow.
        fall = np.maximum(self.decay * self.width, 1e-30)
        length = np.where(np.isfinite(fall), self.width, 1.0) / np.where(
            np.isfinite(fall), fall, self.decay
        )
        kept = -np.expm1(-fall)
        mass = np.cumsum(np.exp(self.peak - self.peak.max()) * kept * length)
        piece = np.searchsorted(mass, pick * mass[-1], side="right")
        drop = -np.log1p(-place * kept[piece])
        return self.anchor[piece] + self.side[piece] * drop * length[piece], self.peak[piece] - drop


def _check_concave(x: np.ndarray, h: np.ndarray, gaps: np.ndarray, slope: np.ndarray) -> None:
    """Raise if a point lies below the chord of its neighbours by more than rounding explains."""
    sag = np.diff(slope) * (gaps[:-1] / (gaps[:-1] + gaps[1:])) * gaps[1:]
    if sag.max() <= _NEGLIGIBLE:
        return
    with np.errstate(over="ignore"):
        is_single = (h.astype(np.float32) == h).all()
    precision = np.finfo(np.float32 if is_single else np.float64).eps
    size = np.abs(h[1:-1]) + np.abs(slope[1:] * x[1:-1])
    excess = sag - _NEGLIGIBLE - 1e-6 * (h.max() - h[1:-1]) - 8 * precision * size
    if (excess > 0).any():
        raise NotLogConcave.near(x[1 + np.where(excess > 0, h[1:-1], -np.inf).argmax()])
