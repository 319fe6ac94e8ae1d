"""``scan``: a loop over time whose body may have ``pyro.sample`` statements."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import TreeSpec, tree_flatten, tree_map_only

from .. import options
from ..compiler import Leaves, differentiable_scan
from .sites import ScanMessenger


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Call ``carry, y = f(carry, x)`` for each row ``x`` of ``xs``, and stack the ``y``.

    The kernels compile ``f`` once, however long the loop. Elsewhere this is a Python loop. Each
    ``pyro.sample`` statement in ``f`` becomes one site, whose first dimension is time.

    Args:
        f: The body. It may close over latents, has no side effects, and has the same sample
            statements at every step. Their plates go inside it.
        init: The first carry: a tensor, a number, None, or tuples, lists and dicts of those.
        xs: The same, of tensors with one row for each step.
        length: The number of steps, if ``xs`` has no tensors.
        reverse: Whether to start at the last row. Results and sites keep the order of ``xs``.

    Returns:
        The last carry, and the ``y`` of all steps, stacked along a new first dimension.
    """
    inputs, input_tree = _flattened(xs)
    lengths = {len(leaf) if leaf.dim() else 0 for leaf in inputs}
    lengths |= set() if length is None else {options.count("length", length)}
    if len(lengths) != 1 or 0 in lengths:
        raise ValueError(
            "scan needs one number of steps, of at least 1, from length or from the first "
            f"dimension of each tensor in xs. It was given {sorted(lengths) or 'none'}."
        )
    (count,) = lengths
    in_order = (lambda rows: rows.flip(0)) if reverse else (lambda rows: rows)
    inputs, sites = tuple(map(in_order, inputs)), ScanMessenger(count, in_order)
    carry, carry_tree = _flattened(init)
    output_trees: list[_Tree] = []

    def step(carry: Leaves, row: Leaves) -> tuple[Leaves, Leaves]:
        nonlocal carry_tree
        with sites.step(row[len(inputs) :]) as site_rows:
            result = f(carry_tree.filled(carry), input_tree.filled(row))
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise ValueError("The body of scan must return a pair: the next carry, and y or None.")
        (carry, carry_tree), (outputs, tree) = map(_flattened, result)
        output_trees.append(tree)
        return carry, (*outputs, *site_rows)

    # The first steps find the sites, and give the carry the shapes and dtypes that it keeps.
    rows: list[Leaves] = []
    has_settled = False
    while len(rows) < count and not (has_settled and sites.may_compile):
        before, sites.index = (_types(carry), carry_tree), len(rows)
        carry, row = step(carry, tuple(leaf[len(rows)] for leaf in (*inputs, *sites.given_rows())))
        has_settled = (_types(carry), carry_tree) == before
        rows.append(row)
    if len({tuple(leaf.shape for leaf in row) for row in rows}) > 1:
        raise ValueError(
            "The y and the sites of scan's body must have the same shapes at every step. Give "
            "init the shapes of the later carries."
        )
    stacks = list(map(torch.stack, zip(*rows, strict=True)))
    if done := len(rows) % count:
        rest = tuple(leaf[done:] for leaf in (*inputs, *sites.given_rows()))
        carry, later = differentiable_scan(step, carry, rest, count - done)
        stacks = list(map(torch.cat, zip(stacks, later, strict=True)))
    stacks, tree = list(map(in_order, stacks)), output_trees[0]
    sites.finish(stacks[sum(tree.is_tensor) :])
    return carry_tree.filled(carry), tree.filled(stacks)


class _Tree(NamedTuple):
    """The structure of nested tuples, lists and dicts whose leaves are tensors or None."""

    spec: TreeSpec
    is_tensor: tuple[bool, ...]

    def filled(self, tensors: Iterable[Tensor]) -> Any:
        remaining = iter(tensors)
        return self.spec.unflatten([next(remaining) if x else None for x in self.is_tensor])


def _types(leaves: Leaves) -> list[tuple[torch.Size, torch.dtype]]:
    return [(leaf.shape, leaf.dtype) for leaf in leaves]


def _flattened(nest: Any) -> tuple[Leaves, _Tree]:
    leaves, spec = tree_flatten(tree_map_only((int, float), torch.tensor, nest))
    for leaf in leaves:
        if leaf is not None and not isinstance(leaf, Tensor):
            raise TypeError(
                "The carry, xs and y of scan hold tensors, numbers and None, in tuples, lists and "
                f"dicts. One holds a {type(leaf).__name__}."
            )
    tensors = tuple(leaf for leaf in leaves if leaf is not None)
    return tensors, _Tree(spec, tuple(leaf is not None for leaf in leaves))
