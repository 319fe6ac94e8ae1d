"""ESS per second from the logged rows, and ratios between samplers."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import geometric_mean
from typing import NamedTuple

from benchmarks.results import Row


class Speed(NamedTuple):
    """A speed, or a ratio of two, and whether every run that it describes was right."""

    value: float
    right: bool


Speeds = dict[str, Speed]  # by posterior


def combine(speeds: Sequence[Speed]) -> Speed:
    return Speed(geometric_mean(s.value for s in speeds), all(s.right for s in speeds))


def speeds(rows: Sequence[Row], suite: str, sampler: str, label: str) -> Speeds:
    """The cold or warm ESS per second of a sampler: the geometric mean over seeds."""
    runs = defaultdict(list)
    for row in rows:
        if (row["suite"], row["sampler"]) == (suite, sampler) and row.get(f"{label}_ess", 0) > 0:
            value = row[f"{label}_ess"] / row[f"{label}_s"]
            runs[row["posterior"]].append(Speed(value, row[f"{label}_right"]))
    return {posterior: combine(seeds) for posterior, seeds in runs.items()}


def ratios(
    rows: Sequence[Row], suite: str, sampler: str, peers: Sequence[str], label: str
) -> Speeds:
    """A sampler's speed over that of the fastest peer that was right, where there is one."""
    theirs = [speeds(rows, suite, peer, label) for peer in peers]
    result = {}
    for posterior, ours in speeds(rows, suite, sampler, label).items():
        finished = [peer[posterior] for peer in theirs if posterior in peer]
        if rivals := [speed.value for speed in finished if speed.right]:
            result[posterior] = Speed(ours.value / max(rivals), ours.right)
    return result
