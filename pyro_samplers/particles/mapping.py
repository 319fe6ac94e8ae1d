"""Applies a function of one draw to all draws: in blocks if that is right, else one by one."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..chains.runner import one_blas_thread
from ..compiler import CompilerFault, Stream, compile_function, reporting_to, scan_rows
from ..compiler.trace.dispatch import DispatchMode
from ..target.setup.generators import REPLAYS, draws_only_from_torch

Named = dict[Any, Tensor]

_BAR_DELAY = 1.0  # in seconds
#: Compiling an operator takes about as long as torch takes to compute so many elements.
_ELEMENTS_WORTH_COMPILING = 2**17
_RUNS_WORTH_COMPILING = 100  # or as long as it takes to run the operator so many times
# Small enough that a block stays near the cache.
_ELEMENTS_PER_NATIVE_BLOCK = 2**18
_ELEMENTS_PER_VMAP_BLOCK = 2**20
_SHARE_IN_USE = 16  # one in so many computed elements is taken to be needed at a time


class DrawFunction(NamedTuple):
    """A function from one draw to named tensors, in the forms that a block of draws needs."""

    plain: Callable[[Named], Named]
    #: The form for ``vmap``, which also takes a batch of zeros.
    batched: Callable[[Named, Tensor], Named]
    #: The form to compile. It also takes an earlier result of its own, or an empty dict,
    #: and uses the random values in that, so that torch can repeat what native code did.
    repeatable: Callable[[Named, Named], Named]
    is_random: bool = False
    may_use_other_generators: bool = False


def map_over_draws(function: DrawFunction, draws: Named, count: int, label: str) -> Named:
    """Stack the results for ``count`` rows of ``draws``, with NaN where a row lacks one."""
    with tqdm(total=count, desc=label, delay=_BAR_DELAY, leave=False, miniters=0) as bar:
        for blocks in _ways(function, draws, count, lambda: bar.update(0)):
            # A branch, NumPy or a write in place may raise. A real fault recurs in the loop.
            with suppress(Exception), warnings.catch_warnings():
                warnings.simplefilter("ignore")  # about operators that vmap has to loop over
                return _joined(blocks, count, bar)
            bar.update(-bar.n)
        return _one_by_one(function.plain, draws, count, bar)


def _ways(
    function: DrawFunction, draws: Named, count: int, tick: Callable[[], Any]
) -> Iterator[Iterator[Named]]:
    """The ways to make blocks of results that are worth trying, fastest first."""

    def first() -> Named:
        tick()
        return function.plain(_select(draws, 0))

    example = first()  # before the count, as a first call may do more than the rest
    if function.may_use_other_generators:
        same_draws = partial(torch.random.fork_rng, devices=[])
        if count <= 2 * REPLAYS or not draws_only_from_torch(first, same_draws):
            return
    cost = _Cost()
    with suppress(Exception), cost:  # not every model can run in a dispatch mode
        first()
    kept = [*example.values(), *_select(draws, 0).values()]
    size = max(cost.largest, sum(x.numel() for x in kept), cost.elements // _SHARE_IN_USE)
    rows = max(_ELEMENTS_PER_NATIVE_BLOCK // size, 1)
    blocks = _native_blocks(function.repeatable, draws, count, rows, tick)
    native = ({name: block[name] for name in example} for block in blocks)
    is_large = count * cost.elements > _ELEMENTS_WORTH_COMPILING * cost.operators
    if is_large:
        yield native
    if (rows := _ELEMENTS_PER_VMAP_BLOCK // size) > 1:
        yield _vmap_blocks(function, draws, count, rows)
    if not is_large and count > _RUNS_WORTH_COMPILING:
        yield native


class _Cost(DispatchMode):
    """Counts the operators that run, and the elements that they compute."""

    def __init__(self) -> None:
        super().__init__()
        self.operators, self.elements, self.largest = 0, 0, 1

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = operator(*args, **(kwargs or {}))
        self.operators += 1
        if isinstance(result, Tensor) and result.layout is torch.strided and not operator.is_view:
            self.elements += result.numel()
            self.largest = max(self.largest, result.numel())
        return result


def _native_blocks(
    function: Callable[[Named, Named], Named],
    draws: Named,
    count: int,
    rows: int,
    tick: Callable[[], Any],
) -> Iterator[Named]:
    names: list[Any] = []

    def body(carry: tuple[()], row: tuple[Tensor, ...]) -> Any:
        found = function(dict(zip(draws, row[1:], strict=True)), {})
        names[:] = found
        return carry, tuple(found.values())

    def arguments(start: int) -> tuple[Any, ...]:
        """A block of the draws, filled up with the last. The indices serve if there are none."""
        indices = torch.arange(start, start + rows).clamp(max=count - 1)
        inputs = indices, *_select(draws, indices).values()
        return inputs, torch.tensor(min(rows, count - start), dtype=torch.float64)

    stream = Stream(int(torch.randint(2**62, ())))
    with reporting_to(lambda stage: tick()):
        loop = partial(scan_rows, body, ())
        native = compile_function(loop, arguments(0), is_verified=True)
    starts = range(0, count, rows)
    found = native.in_turn(map(arguments, starts), stream)
    for start in starts:
        with one_blas_thread():
            results = next(found)[1]
        block = _select(dict(zip(names, results, strict=True)), slice(count - start))
        if any(np.isnan(x.numpy()).any() for x in block.values()):
            raise CompilerFault("it gave NaN, where torch may raise")
        _check(function, draws, count, block, range(start, start + rows))
        yield block


def _vmap_blocks(function: DrawFunction, draws: Named, count: int, rows: int) -> Iterator[Named]:
    batched = torch.vmap(function.batched, randomness="different")
    for start in range(0, count, rows):
        zeros = torch.zeros(min(rows, count - start))
        block = batched(_select(draws, slice(start, start + rows)), zeros)
        if not function.is_random:
            span = range(start, start + rows)
            _check(lambda draw, _: function.plain(draw), draws, count, block, span)
        yield block


def _check(
    function: Callable[[Named, Named], Named], draws: Named, count: int, block: Named, span: range
) -> None:
    """Raise unless plain torch agrees at the first, middle and last draw, where in ``span``."""
    for row in filter(span.__contains__, {0, count // 2, count - 1}):
        found = _select(block, row - span.start)
        plain = function(_select(draws, row), found)
        if found.keys() != plain.keys() or not all(
            found[name].shape == x.shape
            and torch.allclose(found[name].double(), x.double(), 1e-3, 1e-4, equal_nan=True)
            for name, x in plain.items()
        ):
            raise ArithmeticError("A block of draws disagrees with plain torch.")


def _joined(blocks: Iterator[Named], count: int, bar: Any) -> Named:
    results: Named = {}
    start = 0
    for block in blocks:
        size = max(map(len, block.values()), default=0)
        for name, value in block.items():
            if name not in results:
                results[name] = _table(value[0], count)
            results[name][start : start + size] = value
        start += size
        bar.update(size)
    return results


def _one_by_one(function: Callable[[Named], Named], draws: Named, count: int, bar: Any) -> Named:
    results: Named = {}
    irregular: dict[Any, dict[int, Tensor | None]] = {}  # by name and row
    for row in range(count):
        found = function(_select(draws, row))
        for name in [name for name in found if name not in results]:
            results[name] = _table(found[name], count)
            irregular[name] = dict.fromkeys(range(row))
        for name, table in results.items():
            value = found.get(name)
            if value is not None and (value.shape, value.dtype) == (table.shape[1:], table.dtype):
                table[row] = value
            else:
                irregular[name][row] = value
        bar.update()
    for name, others in irregular.items():
        if others:
            results[name] = _stack_ragged([others.get(*pair) for pair in enumerate(results[name])])
    return results


def _table(row: Tensor, count: int) -> Tensor:
    """Room for ``count`` such rows. NumPy asks for huge pages, which fill several times faster."""
    if not row.is_cpu or not row.numel():
        return row.new_empty((count, *row.shape))
    memory = torch.from_numpy(np.empty(count * row.nbytes, np.uint8))
    return memory.view(row.dtype).view(count, *row.shape)


def _select(tensors: Mapping[Any, Tensor], rows: int | slice | Tensor) -> Named:
    return {name: value[rows] for name, value in tensors.items()}


def _stack_ragged(values: Sequence[Tensor | None]) -> Tensor:
    """Stack, with NaN where a value is absent or smaller than the largest."""
    present = [value for value in values if value is not None]
    if len(present) == len(values) and len({value.shape for value in present}) == 1:
        return torch.stack(present)
    dims = max(value.dim() for value in present)
    shapes = [(1,) * (dims - value.dim()) + value.shape for value in present]
    dtype = present[0].dtype if present[0].is_floating_point() else torch.float64
    shape = (len(values), *map(max, zip(*shapes, strict=True)))
    stacked = present[0].new_full(shape, math.nan, dtype=dtype)
    rows = (row for row, value in enumerate(values) if value is not None)
    for row, value, own in zip(rows, present, shapes, strict=True):
        stacked[row][tuple(slice(size) for size in own)] = value.reshape(own)
    return stacked
