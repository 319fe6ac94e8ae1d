"""Sweeps for a discrete site that sets the location or scale of a continuous one."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ..chains.compiled_model import CompiledModel
from ..geometry import Transform
from ..target.discrete.switches import Switches
from ..transitions import Block, Composition
from ..transitions.reparameterised import Reparameterised, TransformedDensity, TransformedTerms
from ..transitions.state import parts_of
from ..transitions.sweep import Sweep
from ..transitions.windows import Continuous
from .discrete import DerivedModel, default_sweeps, sweep_of

_MOST_UPDATED_SINGLY = 32  # each takes a whole evaluation, which only a spike is worth


def standardised_sweeps(
    compiled: CompiledModel, switches: Switches, discrete: Sequence[str], continuous: Sequence[str]
) -> Reparameterised | None:
    """Build sweeps of the given sites with the standardised values held fixed, if any needs one."""
    discrete = [name for name in discrete if name in switches.switching]
    if not discrete and not continuous:
        return None
    transform = Transform(*map(compiled.prepare_of_position, (switches.forward, switches.inverse)))
    start = transform.inverse(compiled.examples[0])[0].nan_to_num(0.0, 0.0, 0.0)
    start = torch.where(compiled.target.is_discrete, start, start.clamp(-2, 2))
    density, terms = (
        TransformedDensity(compiled.density, transform),
        TransformedTerms(compiled.terms, transform),
    )
    view = DerivedModel(compiled.target, density, terms, [start], compiled.independent_groups)
    sweeps = default_sweeps(view, discrete).parts
    if continuous:
        block = Block.of(compiled.target.unconstrained.spans, continuous)
        sweeps += (sweep_of(view, list(continuous), Continuous.learning(block.take(start)), row=1),)
    singles = sum(sweep.singles for sweep in parts_of(sweeps, Sweep))
    if singles > _MOST_UPDATED_SINGLY and not switches.spiked:
        return None
    return Reparameterised(transform, Composition(sweeps))
