"""Write a scheduled program as LLVM IR."""

from __future__ import annotations

import numpy as np

from ..collector import collector_paused
from ..ir.grouping import grouped
from ..ir.memory import GENERATOR, Address
from ..ir.nodes import Node
from ..ir.schedule import LoopNest, RepeatLoop, Schedule, Step
from ..ir.translate import Graph
from .access import store_scalar
from .assembly import Assembly
from .instructions import Scalars
from .loop_nests import GroupedLoopEmitter, LoopNestEmitter
from .sparse_loops import emit_triangular

_SAMPLER_SCRATCH = 32  # doubles; NumPy's binomial_t takes 17
_FLAGS = {"check_index": ("bad_index", "i64"), "guard": ("missed", "i16")}  # in the context


@collector_paused()
def emit(program: Graph) -> Assembly:
    schedule = Schedule(program.roots)
    emitter = _Emitter(schedule, Assembly(program.interface))
    kept: dict[Node, int] = {}
    for step in schedule.steps:
        emitter.code.start_step()
        emitter.steps([step], kept)
    return emitter.code


class _Emitter:
    def __init__(self, schedule: Schedule, code: Assembly) -> None:
        self.code = code
        self.scalars = Scalars(self.code)
        self.users = schedule.users
        self.emitted: set[Node] = set()

    def steps(self, steps: list[Step], kept: dict[Node, int]) -> None:
        for step in steps:
            self.code.end_long_block()
            if isinstance(step, LoopNest):
                self._nest(step, kept)
            elif isinstance(step, RepeatLoop):
                self._loop(step, dict(kept))  # what a loop keeps is lost if it makes no pass
            elif step.op not in ("constant", "allocate", "table", "join"):
                self._scalar(step)

    def _nest(self, nest: LoopNest, kept: dict[Node, int]) -> None:
        for loop in grouped(nest):
            if isinstance(loop, LoopNest):
                LoopNestEmitter(self.scalars, loop, kept, self.users, self.emitted).emit()
            else:
                GroupedLoopEmitter(self.scalars, loop).emit()

    def _scalar(self, node: Node) -> None:
        code, scalars = self.code, self.scalars
        if node.op in ("load", "gather"):
            scalars.values[node] = code.let(f"load double, ptr {self._element(node)}")
        elif node.op in ("store", "scatter"):
            value = scalars.value(node.args[1])
            store_scalar(scalars, self._element(node), value, node.detail.combine)
        elif node.op == "call":
            symbol, arguments = node.detail
            operands = ", ".join(self._argument(node, argument) for argument in arguments)
            code.do(f"call void {symbol}({operands})")
        elif node.op == "triangular":
            emit_triangular(code, node)
        elif node.op == "linked":
            code.call_linked(node.detail, code.address(node))
        elif node.op == "draws":
            if node.detail.size:
                self._draws(node)
        elif node.op in _FLAGS:
            name, kind = _FLAGS[node.op]
            field = code.context_field(name)
            bad = code.let(f"zext i1 {scalars.flag(node.args[0])} to {kind}")
            seen = code.let(f"or {kind} {bad}, {code.let(f'load {kind}, ptr {field}')}")
            code.do(f"store {kind} {seen}, ptr {field}")
        elif node.op == "integer":
            offset, position = node.detail
            place = code.offset(code.address(node.args[0], offset), position, "i32")
            scalars.values[node] = code.let(
                f"sitofp i32 {code.let(f'load i32, ptr {place}')} to double"
            )
        else:
            scalars.emit(node)

    def _element(self, node: Node) -> str:
        if node.op in ("gather", "scatter"):
            index = self.scalars.index(node.args[-1])
            start = node.detail if node.op == "gather" else 0
            return self.code.offset(self.code.address(node.args[0], start), index)
        window = node.detail if node.op == "load" else node.detail.window
        return self.code.address(node.args[0], window.offset)

    def _argument(self, call: Node, argument: object) -> str:
        if isinstance(argument, Address):
            return f"ptr {self.code.address(call.args[argument.operand], argument.offset)}"
        if isinstance(argument, bytes):
            return f"ptr {self.code.embed(np.frombuffer(argument.ljust(8, bytes(1))))}"
        if argument == GENERATOR:
            return f"ptr {self.scalars.generator()}"
        return f"i64 {argument}"

    def _draws(self, node: Node) -> None:
        code, (symbol, size, (result, *kinds), offsets) = self.code, node.detail
        # The binomial's sampler keeps its set-up in a last argument, which the others do not read.
        scratch = code.offset("%frame", code.reserve(_SAMPLER_SCRATCH))
        code.do(f"store i64 0, ptr {scratch}")
        with code.counting(size, 1, {}) as counter:
            arguments = [f"ptr {self.scalars.generator()}"]
            for buffer, offset, kind in zip(node.args[1:], offsets, kinds, strict=True):
                x = code.let(
                    f"load double, ptr {code.offset(code.address(buffer, offset), counter)}"
                )
                x = x if kind == "double" else code.let(f"fptosi double {x} to {kind}")
                arguments.append(f"{kind} {x}")
            x = code.let(f"call {result} {symbol}({', '.join(arguments)}, ptr {scratch})")
            x = x if result == "double" else code.let(f"sitofp {result} {x} to double")
            code.do(f"store double {x}, ptr {code.offset(code.address(node), counter)}")

    def _loop(self, block: RepeatLoop, kept: dict[Node, int]) -> None:
        code, loop, body = self.code, block.loop, block.loop.detail
        before, head, inside, latch, after, following = (code.name() for _ in range(6))
        passes = self.scalars.value(loop.args[1])
        code.enter(before)
        code.enter(head)
        counter = code.let(f"phi i64 [0, {before}], [{following}, {latch}]")
        more = code.let(f"fcmp olt double {code.let(f'sitofp i64 {counter} to double')}, {passes}")
        stop = code.let(f"load volatile i64, ptr {code.context_field('stop')}")
        go_on = code.let(f"and i1 {more}, {code.let(f'icmp eq i64 {stop}, 0')}")
        code.enter(inside, f"i1 {go_on}, label {inside}, label {after}")

        self.steps(block.steps, kept)
        finished = self.scalars.flag(body.finished)
        self._copy(code.address(loop), code.address(body.updated), body.carry_size)
        for size, source, stack in body.rows:
            row = code.offset(code.address(loop, stack), code.let(f"mul i64 {counter}, {size}"))
            self._copy(row, code.address(body.updated, source), size)
        code.enter(latch)
        code.do(f"{following} = add i64 {counter}, 1")
        code.enter(after, f"i1 {finished}, label {after}, label {head}")

    def _copy(self, target: str, source: str, size: int) -> None:
        arguments = ("ptr", target), ("ptr", source), ("i64", str(8 * size)), ("i1", "false")
        self.code.intrinsic("memcpy.p0.p0.i64", "void", *arguments)
