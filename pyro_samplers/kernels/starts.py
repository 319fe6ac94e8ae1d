"""Where a chain tries to start, in order, until it finds a finite density."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..target import ModelTarget, Target
from ..target.repair import mended_starts

_TRIES, _USUAL_TRIES, _SORTED_TRIES = 100, 20, 20


def candidate_starts(target: Target, may_widen: bool) -> Iterator[Tensor]:
    """Later ones lie further out if ``may_widen``, as the data may rule out all near the origin."""
    for attempt in range(_TRIES):
        is_wide = may_widen and attempt >= _USUAL_TRIES
        yield _wide_start(target, attempt) if is_wide else target.draw_start()
    if may_widen and any(target.unconstrained.shapes.values()):
        yield from (_sorted_start(target, attempt % 2 == 1) for attempt in range(_SORTED_TRIES))
    if isinstance(target, ModelTarget) and target.discrete:
        yield from mended_starts(target)


def _sorted_start(target: Target, descending: bool) -> Tensor:
    """With each vector in order, as cutpoints must be, which chance would hardly ever give."""
    start, layout = target.draw_start(), target.unconstrained
    for name, shape in layout.shapes.items():
        if shape and name not in target.discrete:
            values = start[layout.spans[name]].view(shape)
            values.copy_(values.sort(descending=descending).values)
    return start


def _wide_start(target: Target, attempt: int) -> Tensor:
    """Discrete sites go to either end of their range, where most constraints are met."""
    reach = 2 ** (attempt // 2 % 8 - 1)
    start = target.draw_dispersed(2)[attempt % 2] * reach
    if not target.discrete:
        return start
    drawn, high = target.draw_start(), attempt % 3
    start = torch.where(target.is_discrete | (attempt % 5 > 0), drawn, start)
    for name, lattice in target.discrete.items():
        values = start[target.unconstrained.spans[name]]
        if lattice.size is not None and not lattice.may_grow:
            values.fill_(lattice.low + (lattice.size - 1 if high else 0))
        elif lattice.row == 1 and high:
            values.add_(2 ** ((attempt - _USUAL_TRIES) // 4))
            if lattice.size is not None:
                values.clamp_(max=lattice.low + lattice.size - 1)
    return start
