"""A function of one vector on a GPU, traced once for each size of batch and then replayed.

A CUDA graph saves Python's cost for each operator. Where tensors are large, Inductor first fuses
the operators, which saves passes over the device's memory.
"""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, fx

from .batch import call_stacked
from .pytrees import flatten

Outputs = Sequence[Tensor]

_CALLS_BEFORE_TRACING = 16
_ROWS_ALIGNED = 8
_ELEMENTS_TO_FUSE = 2**29  # written by all the operators, which takes over a millisecond
_READS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Replayed:
    """A pure function from a vector to a tuple of tensors, for use alone or under ``torch.vmap``.

    One that cannot be traced is simply called.
    """

    def __init__(self, function: Callable[[Tensor], Outputs]) -> None:
        self.function, self.is_traceable = function, True
        self.programs: dict[int, Callable[[Tensor], Outputs]] = {}  #: by their rows
        self._calls = Counter[int]()

    def __call__(self, vector: Tensor) -> Outputs:
        if not self.is_traceable:
            return self.function(vector)
        return _OnWholeBatch.apply(vector.detach(), self)

    def on_vectors(self, vectors: Tensor) -> Outputs:
        """A batch is padded to the rows of a program, so that few programs serve a run."""
        rows = vectors.reshape(-1, vectors.shape[-1]).clone(memory_format=torch.contiguous_format)
        count = len(rows)
        size = count if count == 1 else count + -count % _ROWS_ALIGNED
        size = min([x for x in self.programs if x >= count > 1], default=size)
        self._calls[size] += 1
        padded = rows if size == count else torch.cat([rows, rows[:1].expand(size - count, -1)])
        if self._calls[size] == _CALLS_BEFORE_TRACING + 1:
            try:
                self.programs[size] = _program(traced(self._on_rows, padded), padded)
            except Exception:  # if the fault is the function's own, the plain call raises it
                self.is_traceable = False
        if size in self.programs:
            found = self.programs[size](padded)
        elif vectors.dim() == 1:
            return tuple(self.function(vectors))
        else:
            found = self._on_rows(rows)
        return tuple(x[:count].reshape(vectors.shape[:-1] + x.shape[1:]) for x in found)

    def _on_rows(self, rows: Tensor) -> Outputs:
        return tuple(call_stacked(lambda _, row: self.function(row), (), rows))


class _OnWholeBatch(torch.autograd.Function):
    """Takes a call out of ``torch.vmap``, with the batch's dimensions in front."""

    @staticmethod
    def forward(vectors: Tensor, replayed: Replayed) -> Outputs:
        return replayed.on_vectors(vectors)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(info: Any, dims: Any, vectors: Tensor, replayed: Replayed) -> tuple[Outputs, int]:
        return _OnWholeBatch.apply(vectors.movedim(dims[0], 0), replayed), 0


def traced(function: Callable[[Tensor], Outputs], example: Tensor) -> fx.GraphModule:
    """The function's operators. It raises if they may differ from one call to the next."""
    from torch.fx.experimental.proxy_tensor import make_fx  # slow to import

    module = make_fx(lambda x: function(x), _error_on_data_dependent_ops=False)(example)
    varying = set[fx.Node]()
    for node in list(module.graph.nodes):
        tags = set(getattr(node.target, "tags", ()))
        if node.op == "placeholder" or varying.intersection(node.all_input_nodes):
            varying.add(node)
        is_read = tags & _READS or any(x.device != example.device for x in _results(node))
        if torch.Tag.nondeterministic_seeded in tags or (is_read and node in varying):
            raise RuntimeError(f"{node.target} cannot be replayed.")
        if torch.Tag.data_dependent_output in tags and not node.users:  # as of int(data.max())
            module.graph.erase_node(node)
    module.recompile()
    return module


def _results(node: fx.Node) -> list[Tensor]:
    value = node.meta.get("val")
    return flatten(tuple(value) if isinstance(value, list) else value)[0]


def _program(module: fx.GraphModule, example: Tensor) -> Callable[[Tensor], Outputs]:
    """The fastest form that the operators allow. A graph cannot hold one that waits for the GPU."""
    program: Any = module
    with suppress(RuntimeError), torch.cuda.device(example.device):
        with _refusing_to_wait():
            module(example)
        nodes = [x for x in module.graph.nodes if not getattr(x.target, "is_view", True)]
        if sum(x.numel() for node in nodes for x in _results(node)) >= _ELEMENTS_TO_FUSE:
            program = _fused(module, example)
        program = _captured(program, example)
    return program


def _fused(module: fx.GraphModule, example: Tensor) -> Callable[[Tensor], Outputs]:
    from torch import _inductor  # slow to import

    try:  # the option keeps the clock from choosing between kernels that round differently
        fused: Any = _inductor.compile(module, [example], {"deterministic": True})
        fused(example)
    except Exception:  # it needs Triton and a C compiler
        return module
    return fused


def _captured(
    function: Callable[[Tensor], Outputs], example: Tensor
) -> Callable[[Tensor], Outputs]:
    graph, given = torch.cuda.CUDAGraph(), example.clone()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        results = function(given)

    def replay(rows: Tensor, function: Any = function) -> Outputs:  # whose constants must live on
        given.copy_(rows)
        graph.replay()
        return [x.clone() for x in results]

    return replay


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
