"""A start for discrete sites that the data constrain element by element.

Redrawing a whole plate until every element is valid at once would never end.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from .errors import FAILED_EVALUATION
from .lattice import Lattice
from .model import ModelTarget

_RESTARTS, _ROUNDS = 3, 60
_LARGEST_COUNT = 2**16


def mended_starts(target: ModelTarget) -> Iterator[Tensor]:
    """Redraw the elements that line up with a term that is not finite, until no term is."""
    for _ in range(_RESTARTS):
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
                    values.copy_(
                        torch.where(_blamed(values, faults), _any(values, lattice), values)
                    )


def _blamed(values: Tensor, faults: list[Tensor]) -> Tensor:
    blamed = torch.zeros_like(values, dtype=torch.bool)
    for fault in faults:
        try:
            blamed |= torch.broadcast_tensors(fault, values)[0].sum_to_size(values.shape).bool()
        except RuntimeError:  # it belongs to another plate
            continue
    return blamed


def _any(values: Tensor, lattice: Lattice) -> Tensor:
    """Random values for a discrete site.

    They are uniform over a finite range, and uniform in the logarithm for a count.
    """
    uniform = torch.rand_like(values)
    offset = uniform * lattice.size if lattice.size else _LARGEST_COUNT**uniform - 1
    return lattice.low + offset.floor()
