"""Moves for discrete sites. They update element by element, and independent elements together."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import options
from ..chains.compiled_model import CompiledModel
from ..target import Lattice, Target, listed
from ..transitions import Block, Composition, Density, StepSize, Transition, scalar
from ..transitions.state import Terms
from ..transitions.sweep import Groups, Sweep
from ..transitions.windows import Leap, Nearby, Whole, Window
from .base import BaseProposal, Scope
from .independence import Probe, find_groups

#: A range of counts longer than this is walked rather than enumerated.
MOST_COUNTS_ENUMERATED = 64


class Enumerate(BaseProposal):
    """Draw each element of a finite site from its exact conditional, by trying every value."""

    def transition(self, scope: Scope) -> Transition:
        lattices = _lattices(self, scope.compiled, scope.sites)
        if endless := [name for name, lattice in lattices.items() if lattice.size is None]:
            raise ValueError(
                f"Enumerate cannot list the values of {listed(endless)}: use IntegerWalk."
            )
        return default_sweeps(scope.compiled, scope.sites, enumerate_all=True)


class IntegerWalk(BaseProposal):
    """Draw each element among its value and evenly spaced neighbours, in proportion to density.

    Counts with a fixed total move in pairs.

    Args:
        scale: The typical spacing. By default warm-up learns one for each element.
        window: How many values compete, the current one included.
    """

    def __init__(self, scale: float | None = None, window: int = 3) -> None:
        self.scale = None if scale is None else options.positive("scale", scale)
        self.window = options.count("window", window, least=2)

    def transition(self, scope: Scope) -> Transition:
        return Composition(tuple(self.sweeps(scope.compiled, scope.sites)))

    def sweeps(self, compiled: Swept, sites: Sequence[str]) -> list[Sweep]:
        lattices = _lattices(self, compiled, sites)
        sweeps = []
        for row, names in _grouped(lattices, lambda lattice: lattice.row).items():
            example = Block.of(compiled.target.unconstrained.spans, names).take(
                compiled.examples[0]
            )
            zeros = torch.zeros_like(example)
            start = (example.abs() + 1).sqrt() if self.scale is None else zeros + self.scale
            scale = StepSize(start, scalar(0.75 - 1 / self.window), scalar(1e15), zeros, zeros)
            window = Nearby(self.window, scale if self.scale is None else scale.frozen())
            sweeps.append(sweep_of(compiled, names, window, row))
        return sweeps


class DerivedModel(NamedTuple):
    """What sweeps need of a ``CompiledModel``, for a density that is made from the model's own."""

    target: Target
    density: Density
    terms: Terms
    examples: Sequence[Tensor]
    independent_groups: dict[Any, Any]


Swept = CompiledModel | DerivedModel


def default_sweeps(
    compiled: Swept, sites: Sequence[str], enumerate_all: bool = False
) -> Composition:
    """Build sweeps that enumerate the finite sites and walk the counts.

    A site whose range may grow gets both.
    """
    lattices = {name: compiled.target.discrete[name] for name in sites}
    finite = {
        name: lattice
        for name, lattice in lattices.items()
        if lattice.size is not None
        and (enumerate_all or not lattice.may_grow or lattice.size <= MOST_COUNTS_ENUMERATED)
    }
    sweeps = []
    for size, names in _grouped(finite, lambda lattice: max(lattice.size or 0, 2)).items():
        low = torch.from_numpy(_per_element(compiled, names, lambda lattice: lattice.low))
        sweeps.append(sweep_of(compiled, names, Whole(size, low.to(compiled.examples[0])), row=1))
    walked = [name for name, lattice in lattices.items() if name not in finite or lattice.may_grow]
    if leaping := [name for name in walked if lattices[name].has_gaps]:
        sweeps.append(sweep_of(compiled, leaping, Leap(), row=1))
    return Composition((*sweeps, *IntegerWalk().sweeps(compiled, walked)))


def sweep_of(compiled: Swept, names: list[str], window: Window, row: int) -> Sweep:
    """Build a sweep of some sites, with their independent elements in groups."""
    block = Block.of(compiled.target.unconstrained.spans, names)
    membership, owners = np.full(len(block.columns), -1), np.zeros(0)
    if row == 1 and len(membership) > 2:
        membership, owners = _groups_of(compiled, names, block)
    return grouped_sweep(compiled, block, window, membership, owners)._replace(row=row)


def grouped_sweep(
    compiled: Swept, block: Block, window: Window, membership: np.ndarray, owners: np.ndarray
) -> Sweep:
    """Build a sweep of a block from what ``find_groups`` has found."""
    groups, device = None, compiled.target.device
    if len(owners):
        tensors = [torch.from_numpy(array).to(device) for array in (membership, owners)]
        groups = Groups(compiled.terms, scalar(len(owners)), *tensors)
    order = torch.from_numpy(np.argsort(membership >= 0, kind="stable")).to(device)
    singles = scalar(int((membership < 0).sum()))
    return Sweep(compiled.density, block, window, groups, order, singles, row=1)


def _groups_of(compiled: Swept, names: list[str], block: Block) -> tuple[np.ndarray, np.ndarray]:
    """Find a block's independent groups, once for all the transitions that sweep it."""
    known, key = compiled.independent_groups, (block, compiled.terms)
    if key not in known:
        edges = np.cumsum([compiled.target.unconstrained.shapes[name].numel() for name in names])
        sites = np.split(np.arange(edges[-1]), edges[:-1])
        known[key] = find_groups(_probe(compiled, names, block), sites)
    return known[key]


def _probe(compiled: Swept, names: list[str], block: Block) -> Probe:
    example, columns = compiled.examples[0].numpy(force=True), block.columns
    continuous = ~compiled.target.is_discrete.numpy(force=True)
    random = np.random.default_rng(int(torch.randint(2**62, ())))

    def context() -> Callable[[np.ndarray], np.ndarray]:
        position = example + continuous * random.uniform(-0.5, 0.5, len(example))

        def terms(values: np.ndarray) -> np.ndarray:
            position[columns] = values
            return compiled.terms(torch.from_numpy(position).to(compiled.target.device)).numpy(
                force=True
            )

        return terms

    if continuous[columns].all():
        return Probe(context, example[columns], np.full(len(columns), 2), random)
    size = _per_element(compiled, names, lambda lattice: lattice.size or 0)
    low = _per_element(compiled, names, lambda lattice: lattice.low)
    return Probe(context, np.where(size, low, example[columns]), np.where(size, size, 4), random)


def _lattices(proposal: BaseProposal, compiled: Swept, sites: Sequence[str]) -> dict[str, Lattice]:
    if continuous := [name for name in sites if name not in compiled.target.discrete]:
        raise ValueError(
            f"{type(proposal).__name__} moves only discrete sites, and not {listed(continuous)}. "
            "Assign proposals to sites with Blocks."
        )
    return {name: compiled.target.discrete[name] for name in sites}


def _grouped(lattices: dict[str, Lattice], key: Callable[[Lattice], int]) -> dict[int, list[str]]:
    groups = defaultdict(list)
    for name, lattice in lattices.items():
        groups[key(lattice)].append(name)
    return groups


def _per_element(compiled: Swept, names: list[str], of: Callable[[Lattice], int]) -> np.ndarray:
    sizes = [compiled.target.unconstrained.shapes[name].numel() for name in names]
    return np.repeat([of(compiled.target.discrete[name]) for name in names], sizes)
