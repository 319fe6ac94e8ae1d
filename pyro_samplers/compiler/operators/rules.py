"""The table of rules.

A rule takes the arguments of an ATen operator, with arrays for tensors, and serves all of its
overloads and its in-place version. It returns an array or a list of them, and changes no argument.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from ..ir.nodes import Node

Rule = TypeVar("Rule", bound=Callable[..., Any])


class Effects(NamedTuple):
    """The first argument of rules that draw random numbers, or check indices or guards."""

    depth: int
    checks: list[Node]

    def last_guard(self) -> list[Node]:
        """What a call or a loop must wait for, as a guard may be there to protect it."""
        return next(([node] for node in reversed(self.checks) if node.op == "guard"), [])


RULES: dict[str, tuple[Callable[..., Any], bool]] = {}


def rule(*names: str, effects: bool = False) -> Callable[[Rule], Rule]:
    def enter(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, (function, effects)))
        return function

    return enter
