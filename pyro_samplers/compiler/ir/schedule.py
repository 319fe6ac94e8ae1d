"""Put a graph in order, and gather the work on equal domains into as few loops as possible."""

from __future__ import annotations

import heapq
import math
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from .nodes import Domain, Node


class LoopNest(NamedTuple):
    """One loop nest, for the reductions and stores that are ready at the same time."""

    domain: Domain
    sinks: list[Node]


class RepeatLoop(NamedTuple):
    """A ``repeat`` loop, with the steps of its body."""

    loop: Node
    steps: list[Node | LoopNest | RepeatLoop]


Step = Node | LoopNest | RepeatLoop


class Schedule:
    """The steps of a graph, in order.

    Nodes that vary are no steps of their own: each sweep computes those that it needs.
    """

    def __init__(self, roots: list[Node]) -> None:
        self.users: defaultdict[Node, list[Node]] = defaultdict(list)
        self.steps, _ = self._order(roots, depth=0)

    def _order(self, roots: Iterable[Node], depth: int) -> tuple[list[Step], list[Node]]:
        """The steps at one depth, and the nodes from further out that they need."""
        needs: dict[Node, set[Node]] = {}
        blocks: dict[Node, RepeatLoop] = {}
        outer: dict[Node, None] = {}
        pending = list(roots)
        while pending:
            node = pending.pop()
            if node.depth < depth:
                outer[node] = None
            elif node not in needs:
                args = list(node.args)
                if node.op == "loop":
                    steps, captured = self._order(node.detail.roots, depth + 1)
                    blocks[node] = RepeatLoop(node, steps)
                    args += captured
                for arg in node.args:
                    self.users[arg].append(node)
                needs[node] = {arg for arg in args if arg.depth == depth}
                pending += args
        steps = [blocks.get(s, s) if isinstance(s, Node) else s for s in _list_schedule(needs)]
        return steps, list(outer)


def swept_domain(node: Node) -> Domain:
    """The loop nest that a reduction or a store runs over."""
    if node.op == "reduce":
        return node.args[0].domain
    return node.detail.window.domain if node.op in ("store", "scatter") else ()


def combiner(node: Node) -> str:
    """How a sink or a running total takes in a value."""
    return node.detail if node.op in ("reduce", "running") else node.detail.combine


def in_order(sinks: Sequence[Node], kept: Container[Node] = ()) -> list[Node]:
    """A sweep's nodes, with each sink straight after what it needs.

    That keeps few values waiting in registers.
    """
    ordered: dict[Node, None] = {}
    pending = [(sink, False) for sink in reversed(sinks)]
    while pending:
        node, ready = pending.pop()
        if ready or node in kept:
            ordered[node] = None
        elif node not in ordered:
            pending.append((node, True))
            pending += [(arg, False) for arg in reversed(node.args) if arg.domain]
    return list(ordered)


def _list_schedule(needs: dict[Node, set[Node]]) -> list[Node | LoopNest]:
    """Order the nodes of one depth, and gather them into sweeps.

    Scalars come first, then the shortest loop, so that the long ones wait and take on more.
    """
    waiting = {node: len(args) for node, args in needs.items()}
    dependents = defaultdict(list)
    for node, args in needs.items():
        for arg in args:
            dependents[arg].append(node)
    ready = sorted((node.order, node) for node, count in waiting.items() if not count)
    sweeps: defaultdict[Domain, list[Node]] = defaultdict(list)
    steps: list[Node | LoopNest] = []
    while ready or sweeps:
        if ready:
            node = heapq.heappop(ready)[1]
            if domain := swept_domain(node):
                sweeps[domain].append(node)
                continue
            done = [node]
            if not node.domain:
                steps.append(node)
        else:
            domain = min(sweeps, key=math.prod)
            done = sweeps.pop(domain)
            steps.append(LoopNest(domain, done))
        for node in done:
            for dependent in dependents[node]:
                waiting[dependent] -= 1
                if not waiting[dependent]:
                    heapq.heappush(ready, (dependent.order, dependent))
    return steps
