"""Which entries of which sites belong to the same observation, as far as the model tells."""

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial

import torch

from .replay import Replay


def evident_variables(replay: Replay) -> list[list[str]]:
    """The observed sites and factors, together where they are one outcome beyond doubt.

    So are sites that share out the rows of a plate, as events and censored times do, and the
    numbered sites of a loop. Each list has its observed sites first.
    """
    variables = []
    given = {*replay.data, *replay.factors}  # an observed value that moves may be a prior's
    for names in _grouped(replay.likelihoods + replay.factors, partial(_extent, replay)):
        if given.issuperset(names) and _never_overlap(replay, names):
            variables.append(names)
            continue
        for series in _grouped(names, _unnumbered):
            variables += [series] if _never_overlap(replay, series) else [[n] for n in series]
    return variables


def by_rows(replay: Replay, names: Iterable[str]) -> list[list[str]]:
    """The names grouped by their rows, in the model's order."""
    return _grouped(filter(set(names).__contains__, replay.sites), partial(rows_of, replay))


def rows_of(replay: Replay, name: str) -> Hashable:
    """Make a key that is equal for sites whose terms belong to the same observations."""
    shape, turns = replay.terms[name].shape, tuple(_turns(replay, name).items())
    plates = replay.plates(name, shape, pointwise=True)
    axes = tuple((plates.get(i, name), n) for i, n in enumerate(shape) if n != 1 or i in plates)
    return (turns, axes) if turns or axes else name


def _turns(replay: Replay, name: str) -> dict[str, int]:
    """The index in each sequential plate."""
    frames = replay.sites[name].msg["cond_indep_stack"]
    return {frame.name: frame.counter for frame in frames if not frame.vectorized}


def _extent(replay: Replay, name: str) -> Hashable:
    """Find what a site ranges over: sequential plates, else its dimensions, else a plain loop."""
    shape = replay.terms[name].shape
    axes = (shape, *replay.plates(name, shape, pointwise=True).items()) if shape else ()
    return tuple(_turns(replay, name)) or axes or _unnumbered(name)


def _never_overlap(replay: Replay, names: Sequence[str]) -> bool:
    def turn(name: str) -> Hashable:
        return tuple(_turns(replay, name).values()) or (() if replay.terms[name].dim() else name)

    for together in _grouped(names, turn):
        kept = [~replay.masked(name) for name in together]
        if len({mask.shape for mask in kept}) > 1 or (torch.stack(kept).sum(0) > 1).any():
            return False
    return True


def _unnumbered(name: str) -> str:
    return re.sub(r"(_\d+)+$", "", name)


def _grouped(names: Iterable[str], key: Callable[[str], Hashable]) -> list[list[str]]:
    groups: dict[Hashable, list[str]] = {}
    for name in names:
        groups.setdefault(key(name), []).append(name)
    return list(groups.values())
