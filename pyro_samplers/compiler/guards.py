"""A function with Python branches, compiled one path at a time.

Each path is a recording with guards. Where all of them miss, torch evaluates the point.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from .callback import MAX_PATHS, PYTHON_LOCK, Callback, Outcome
from .native import Native, compile_function, record_nested
from .pytrees import flatten, rebuild
from .trace.python_calls import PythonCalls, functions_intercepted
from .trace.recorder import Recorder
from .trace.tape import NotCompilable
from .trace.ties import ties, ties_minded

# The first paths are compiled when they are first met, so a function with no more than these gives
# the same bits whichever thread gets there first. Then the misses between attempts grow, and a
# path is compiled the sooner the more often it is met.
_EAGER_ATTEMPTS = 7
_LEAST_MISSES, _GROWTH = 32, 0.25
_MOST_OPERATORS = 200_000  # of all paths
_SPARE_BYTES = 2**24  # of stack and of frame, for paths that need more than the first


def compile_guarded(
    function: Callable[..., Any],
    *examples: tuple[Any, ...],
    fallback: Callable[..., Any],
    is_exact: Callable[[Any], bool] = lambda result: False,
    **trust: bool,
) -> Native:
    """Compile a function that may branch on varying values, or use operators with no rule.

    Args:
        fallback: The function in torch, for the points that no compiled path serves. It returns
            None, or other shapes, for NaN throughout.
        is_exact: Whether a result of that owes nothing to rounding, so that its path can wait.
        trust: The flags of ``compile_function`` that save recordings of the first path.
    """
    python = PythonCalls()
    first = _compile_path(python, function, *examples, **trust)
    if not python.decisions:
        return first
    if first.draws:  # to draw again after a miss would favour the paths that are not compiled
        raise NotCompilable(f"it draws random numbers and needs Python{python.decisions[0][0]}")
    return Guarded(function, examples[0], first, python, fallback, is_exact)


def _compile_path(python: PythonCalls, function: Any, *examples: Any, **trust: bool) -> Native:
    """Compile, and again after each failure that shows what else needs Python."""
    while True:
        python.reset()
        try:
            with functions_intercepted():
                return compile_function(function, *examples, python=python, **trust)
        except NotCompilable as error:
            if not python.learns_from(error):
                raise


class Guarded(Callback):
    """The compiled paths of a function, which grow in number as it is called.

    Attributes:
        paths: Those so far, in the order in which they are tried.
        examples: The arguments that each was recorded on.
        calls_back: Why each call back of the first path is needed.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        example: tuple[Any, ...],
        first: Native,
        python: PythonCalls,
        fallback: Callable[..., Any],
        is_exact: Callable[[Any], bool],
    ) -> None:
        inputs, self._arguments = flatten(example)
        reason = f"it branches on a varying value{python.decisions[0][0]}"
        dtypes = [x.dtype for x in inputs]
        super().__init__(first._code.signature, first._skeleton, dtypes, reason, first.work)
        self.cells, self.operators, self.elements = first.cells, first.operators, first.elements
        self.nbytes, self.rounds, self.calls_back = first.nbytes, first.rounds, list(python.reasons)
        self.has_long_scan = first.has_long_scan
        self._function, self._fallback, self._is_exact = function, fallback, is_exact
        self._python, self._first_decisions = python, python.decisions
        self._ties_are_ignored = ties.are_ignored
        self._path_frame = 2 * first.frame_size + _SPARE_BYTES // 8
        self._path_stack = 2 * first.stack_bytes + _SPARE_BYTES
        self.stack_bytes += 8 * self._path_frame + self._path_stack
        self._link[2] = self._path_frame
        self._misses = self._attempts = self._next_attempt = 0
        self._missed: list[Any] | None = None
        self.paths: list[Native] = []
        self.examples: list[tuple[Any, ...]] = []
        self._add(first, example)

    def compute(self, inputs: list[Tensor], tried: int) -> Sequence[Tensor] | Outcome:
        args = rebuild(self._arguments, inputs)
        with PYTHON_LOCK, ties_minded(not self._ties_are_ignored):
            if tried < len(self.paths):  # another thread has compiled one meanwhile
                return Outcome.RETRY
            if self._missed is not None:
                self._missed.append(args)
                return Outcome.DONE
            result = self._timed(
                self._fallback, *rebuild(self._arguments, map(Tensor.clone, inputs))
            )
            self._misses += 1
            if not self._fits(flatten(result)[0]):
                return [torch.full(shape, math.nan) for shape, _ in self._code.signature.outputs]
            if self._is_due(result) and self._compile(args):
                return Outcome.RETRY
        return flatten(result)[0]

    def has_more_paths(self, most: int, points: Sequence[tuple[Any, ...]]) -> bool:
        """Whether the function takes more than so many paths at some points. It compiles none.

        A point that no path could serve counts as one of its own.
        """
        self._missed = missed = list[Any]()
        try:
            for args in points:
                with suppress(IndexError):
                    self(*args)
        finally:
            self._missed = None
        seen: set[object] = {repr(self._first_decisions)}
        for done, args in enumerate(missed):
            if len(seen) > most or len(seen) + len(missed) - done <= most:
                break
            self._python.reset()
            with suppress(Exception), functions_intercepted():  # as of an assertion
                try:
                    record_nested(self._function, args, Recorder(self._python))
                except NotCompilable:
                    seen.add(done)
                else:  # the first path again if a branch in a loop's body goes both ways
                    is_first = self._python.decisions == self._first_decisions
                    seen.add(done if is_first else repr(self._python.decisions))
                self._note_branch()
        return len(seen) > most

    def _is_due(self, result: Any) -> bool:
        operators = sum(path.operators for path in self.paths)
        if len(self.paths) == MAX_PATHS or operators > _MOST_OPERATORS:
            return False
        if self._attempts < _EAGER_ATTEMPTS and not self._is_exact(result):
            return True
        return self._misses >= self._next_attempt + _LEAST_MISSES

    def _compile(self, args: tuple[Any, ...]) -> bool:
        """Add the path that the function takes at some arguments, if it is new and compiles."""
        self._attempts += 1
        self._next_attempt = int(self._misses * (1 + _GROWTH))
        try:
            path = _compile_path(self._python, self._function, args)
        except Exception:  # the fallback serves, and has raised whatever is the function's own
            return False
        finally:
            self._note_branch()
        fits = path.frame_size <= self._path_frame and path.stack_bytes <= self._path_stack
        is_alike = (path._code.signature, path._skeleton) == (self._code.signature, self._skeleton)
        is_known = any((x._code, x._callees) == (path._code, path._callees) for x in self.paths)
        if is_known or path.draws or not (fits and is_alike):
            return False
        self._add(path, args)
        return True

    def _note_branch(self) -> None:
        """Name the line at which the last recording left the first path."""
        for first, last in zip(self._first_decisions, self._python.decisions, strict=False):
            if first != last:
                self.reason = f"it branches on a varying value{last[0]}"
                return

    def _add(self, path: Native, example: tuple[Any, ...]) -> None:
        self.paths.append(path)
        self.examples.append(example)
        self._link[2 + len(self.paths)] = path._link_address
