"""A search for coordinates that are conditionally independent, by probing the terms.

Plates are not taken at their word: a model may sum over one, or index across it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

_MOST_GROUPS = 16
_LEAST_MEMBERS = 3  # fewer are quicker one by one
# Coordinates times terms, where each coordinate is probed alone: quick, and bearable.
_FEW_PROBED_CELLS, _MOST_PROBED_CELLS = 10**7, 10**8
_CHECKS = 24

Pairs = tuple[np.ndarray, np.ndarray]  # terms, and the coordinate that each depends on


class Probe(NamedTuple):
    """The means to evaluate a model's terms at trial values of some coordinates.

    ``context`` draws the other coordinates, and gives the terms as a function of these.
    """

    context: Callable[[], Callable[[np.ndarray], np.ndarray]]
    low: np.ndarray  # of the values to try for each coordinate
    size: np.ndarray
    random: np.random.Generator

    def scenes(self, count: int) -> Iterator[_Scene]:
        """Yield trials at the least values, the greatest, and random ones, which show products."""
        for index in range(count):
            base = (self.size - 1) * index if index < 2 else self.random.integers(self.size)
            other = (base + 1 + self.random.integers(np.maximum(self.size - 1, 1))) % self.size
            terms = self.context()
            yield _Scene(terms, self.low + base, self.low + other, terms(self.low + base))


class _Scene(NamedTuple):
    terms: Callable[[np.ndarray], np.ndarray]
    base: np.ndarray
    other: np.ndarray
    at_base: np.ndarray

    def changing(self, coordinates: np.ndarray) -> np.ndarray:
        values = self.base.copy()
        values[coordinates] = self.other[coordinates]
        return self.terms(values)


def find_groups(probe: Probe, sites: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Find each coordinate's group or -1, and in each group the member that a term depends on.

    A term that depends on none has the number of coordinates. ``sites`` list their coordinates.
    """
    nobody, scenes = len(probe.low), list(probe.scenes(3))
    count = len(scenes[0].at_base)
    groups: list[tuple[list[np.ndarray], np.ndarray]] = []
    for site in sites if not any(np.isnan(scene.at_base).all() for scene in scenes) else ():
        for members, (terms, owners) in _units(scenes, site):
            fits = (group for group in groups if (group[1][terms] == nobody).all())
            if (chosen := next(fits, None)) is None:
                if len(groups) == _MOST_GROUPS:
                    continue
                groups.append(chosen := ([], np.full(count, nobody)))
            chosen[0].append(members)
            chosen[1][terms] = owners
    membership = np.full(nobody, -1)
    kept: list[np.ndarray] = []
    for parts, owners in groups:
        members = np.concatenate(parts)
        if len(members) >= _LEAST_MEMBERS and _holds(probe, members, owners):
            membership[members] = len(kept)
            kept.append(owners)
    return membership, np.array(kept).reshape(len(kept), count)


def _units(scenes: list[_Scene], site: np.ndarray) -> Iterator[tuple[np.ndarray, Pairs]]:
    """Split a site into parts within which no term is shared: the whole, or single elements."""
    if pairs := _owners(scenes, site):
        yield site, pairs
        return
    sample = [_moved_by(scenes, site[place : place + 1]) for place in (0, len(site) // 2, -2)]
    if np.all(sample, axis=0).any():
        return  # one term ties them all together
    cells = len(site) * len(sample[0])
    if cells > _FEW_PROBED_CELLS and (units := _evenly_spaced_units(scenes, site)):
        yield from units
    elif cells <= _MOST_PROBED_CELLS:
        for element in site[:, None]:
            terms = np.flatnonzero(_moved_by(scenes, element))
            yield element, (terms, element.repeat(len(terms)))


def _evenly_spaced_units(scenes: list[_Scene], site: np.ndarray) -> list[tuple[np.ndarray, Pairs]]:
    """Split a site into parts of evenly spaced elements that share no term.

    On a chain or a lattice, some small stride never lands on a neighbour.
    """
    for stride in range(2, _MOST_GROUPS + 1):
        units = []
        for part in (site[first::stride] for first in range(stride)):
            if not (pairs := _owners(scenes, part)):
                break
            units.append((part, pairs))
        else:
            return units
    return []


def _owners(scenes: list[_Scene], part: np.ndarray) -> Pairs | None:
    """Find the element that each term depends on, or None if two elements share a term."""
    touched = _moved_by(scenes, part)
    places = np.zeros(len(touched), int)
    # Changing the elements whose place has a given bit spells out which one a term depends on.
    for bit in range((len(part) - 1).bit_length()):
        has_bit = np.arange(len(part)) >> bit & 1 == 1
        by_ones, by_zeros = _moved_by(scenes, part[has_bit]), _moved_by(scenes, part[~has_bit])
        if (by_ones & by_zeros).any():
            return None
        places += by_ones << bit
        touched |= by_ones | by_zeros
    return np.flatnonzero(touched), part[np.minimum(places[touched], len(part) - 1)]


def _moved_by(scenes: list[_Scene], coordinates: np.ndarray) -> np.ndarray:
    return np.any([~_same(s.changing(coordinates), s.at_base) for s in scenes], axis=0)


def _holds(probe: Probe, members: np.ndarray, owners: np.ndarray) -> bool:
    """Whether, on changing a random half of the members, each term follows its owner alone."""
    for scene in probe.scenes(_CHECKS):
        half = members[probe.random.random(len(members)) < 0.5]
        changed = np.zeros(len(probe.low) + 1, bool)
        changed[half] = True
        expected = np.where(changed[owners], scene.changing(members), scene.at_base)
        if not _same(scene.changing(half), expected).all():
            return False
    return True


def _same(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return (first == second) | (np.isnan(first) & np.isnan(second))
