"""Where a chain tries to start, in order, until it finds a finite density."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from .base import PLACEHOLDER, Target
from .discrete.lattice import Lattice
from .errors import FAILED_EVALUATION
from .layout import as_tensor
from .model import ModelTarget

_TRIES, _USUAL_TRIES, _SORTED_TRIES = 100, 20, 20
_REPAIRS, _ROUNDS = 3, 60
_LARGEST_COUNT = 2**16


def candidate_starts(
    target: Target,
    may_widen: bool,
    initial_params: Mapping[str, Any] | None,
    transforms: Mapping[str, Any] | None = None,
) -> Iterator[Tensor]:
    """The user's own start, or else random ones.

    Later ones lie further out if ``may_widen``, as the data may rule out all near the origin.
    ``transforms`` map the sites to the scale of the user's start, if that is not the target's own.
    """
    if isinstance(initial_params, Mapping):  # a site that is summed out needs no start
        summed = target.enumeration.sites if target.enumeration else ()
        initial_params = {n: x for n, x in initial_params.items() if n not in summed}
        if not initial_params:
            initial_params = None
        elif PLACEHOLDER in target.unconstrained.shapes:
            initial_params[PLACEHOLDER] = 0.0
    if isinstance(initial_params, Mapping) and transforms is not None:
        values = {
            name: transforms[name].inv(as_tensor(x)) if name in transforms else x
            for name, x in initial_params.items()
        }
        yield target.unconstrain(target.constrained.checked_pack(values, "initial_params")).detach()
        return
    if initial_params is not None:
        yield target.unconstrained.checked_pack(initial_params, "initial_params").detach()
        return
    for attempt in range(_TRIES):
        is_wide = may_widen and attempt >= _USUAL_TRIES
        yield _wide_start(target, attempt) if is_wide else target.draw_start()
    if may_widen and any(target.unconstrained.shapes.values()):
        yield from (_sorted_start(target, attempt % 2 == 1) for attempt in range(_SORTED_TRIES))
    if isinstance(target, ModelTarget) and target.discrete:
        yield from _repaired_starts(target)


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


def _repaired_starts(target: ModelTarget) -> Iterator[Tensor]:
    """Redraw the elements that line up with a term that is not finite, until no term is.

    Redrawing a whole plate until every element is valid at once would never end.
    """
    for _ in range(_REPAIRS):
        if (start := target.draw_start()).isnan().any():
            return  # the user chose a value outside a support, and should hear of it
        for _ in range(_ROUNDS):
            try:
                faults = [~terms.isfinite() for terms in target.shaped_terms(start)]
            except FAILED_EVALUATION:
                break
            if not (faults := [fault for fault in faults if fault.any()]):
                yield start
                break
            for name, lattice in target.discrete.items():
                if lattice.row == 1:
                    shape = target.unconstrained.shapes[name]
                    values = start[target.unconstrained.spans[name]].view(shape)
                    redrawn = _random_values(values, lattice)
                    values.copy_(redrawn.where(_blamed(values, faults), values))


def _blamed(values: Tensor, faults: list[Tensor]) -> Tensor:
    blamed = torch.zeros_like(values, dtype=torch.bool)
    for fault in faults:
        try:
            blamed |= torch.broadcast_tensors(fault, values)[0].sum_to_size(values.shape).bool()
        except RuntimeError:  # it belongs to another plate
            continue
    return blamed


def _random_values(values: Tensor, lattice: Lattice) -> Tensor:
    """Random values for a discrete site.

    They are uniform over a finite range, and uniform in the logarithm for a count.
    """
    uniform = torch.rand_like(values)
    offset = uniform * lattice.size if lattice.size else _LARGEST_COUNT**uniform - 1
    return lattice.low + offset.floor()
