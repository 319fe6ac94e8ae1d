"""Variable elimination on a plated factor graph (Obermeyer et al., arXiv:1902.03210).

Variables that share no factor are eliminated in one round, and those with like factors by the same
operators. So a chain of length T takes O(T) arithmetic in O(log T) operators, which compile fast.

Factors come in *stacks* of shape (factor, *variables, *plates), which hold log densities.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import ModelError

_MOST_JOINT_VALUES = 2**20
_FEW_JOINT_VALUES = 512  # so many are cheap enough to pay for fewer rounds
_IMPOSSIBLE = -1e30  # stands for minus infinity, whose logsumexp has no gradient

Scope = tuple[str, ...]  #: the variables of one factor, in the order of its dimensions


class Variable(NamedTuple):
    size: int
    plates: tuple[int, ...]  #: its batch shape, padded to the same length for all


class _Factor(NamedTuple):
    stack: int
    row: int
    scope: Scope


class _Step(NamedTuple):
    """Eliminations that are alike. Each clique starts with the variable that is eliminated."""

    cliques: list[Scope]
    #: For each operand: its stack, its variables' places in the clique, and its rows per clique.
    operands: tuple[tuple[int, tuple[int, ...], int], ...]


class Elimination:
    """An order of elimination, for stacks whose rows have the given scopes."""

    def __init__(self, variables: Mapping[str, Variable], scopes: Sequence[Sequence[Scope]]):
        self.variables, self._steps = variables, list[_Step]()
        self._scopes = [rows[0] for rows in scopes]  # one for each stack, and later each result
        self._uses: dict[int, list[list[int]]] = defaultdict(list)  # a stack's rows, by operand
        self._factors: dict[str, set[_Factor]] = {name: set() for name in variables}
        for stack, rows in enumerate(scopes):
            self._add(stack, rows)
        costs = {name: self._cost(name) for name in variables}
        while costs:
            if (least := min(costs.values())) > _MOST_JOINT_VALUES:
                raise ModelError("they are tied across plates, or too many are tied together")
            bound = max(least, _FEW_JOINT_VALUES)
            for name in self._round([name for name, cost in costs.items() if cost <= bound]):
                if name in self._factors:
                    costs[name] = self._cost(name)
                else:
                    del costs[name]

    @property
    def order(self) -> list[str]:
        """The variables, as ``sample`` joins them."""
        return [clique[0] for step in self._steps for clique in step.cliques]

    def marginal(self, stacks: Sequence[Tensor]) -> list[Tensor]:
        """Terms that add up to the logarithm of the sum over all values."""
        totals = self._forward(stacks)[0]
        return [torch.where(total > _IMPOSSIBLE / 2, total, -math.inf) for total in totals]

    def sample(self, stacks: Sequence[Tensor], uniforms: Tensor) -> Tensor:
        """Draw all variables jointly, with one uniform number for each element."""
        joints = self._forward(stacks)[1]
        shapes = [(len(x.cliques), *self.variables[x.cliques[0][0]].plates) for x in self._steps]
        noise = uniforms.split_with_sizes([math.prod(shape) for shape in shapes])
        places = {
            clique[0]: (number, row)
            for number, step in enumerate(self._steps)
            for row, clique in enumerate(step.cliques)
        }
        drawn: dict[int, Tensor] = {}
        for number, step in reversed(list(enumerate(self._steps))):
            count, *plates = shape = shapes[number]
            cell = uniforms.new_zeros(shape, dtype=torch.long)
            for names in list(zip(*step.cliques, strict=True))[1:]:
                given = _picked(drawn, [places[name] for name in names])
                cell = cell * self.variables[names[0]].size + given
            size = joints[number].shape[1]
            cell = cell[:, None, None].expand(count, size, 1, *plates)
            logits = joints[number].reshape(count, size, -1, *plates).gather(2, cell)[:, :, 0]
            cdf = logits.softmax(1).cumsum(1)[:, :-1]
            drawn[number] = (cdf <= noise[number].reshape(count, 1, *plates)).sum(1)
        return torch.cat([drawn[number].flatten() for number in range(len(shapes))])

    def _add(self, stack: int, scopes: Iterable[Scope]) -> None:
        for row, scope in enumerate(scopes):
            for name in scope:
                self._factors[name].add(_Factor(stack, row, scope))

    def _clique(self, name: str) -> Scope:
        others = [other for factor in sorted(self._factors[name]) for other in factor.scope]
        return tuple(dict.fromkeys([name, *others]))

    def _cost(self, name: str) -> float:
        """The number of joint values. A variable must wait for neighbours in further plates."""
        clique = self._clique(name)
        if self._plates(clique) != self.variables[name].plates:
            return math.inf
        return math.prod(self.variables[other].size for other in clique)

    def _plates(self, scope: Scope) -> tuple[int, ...]:
        return tuple(map(max, zip(*[self.variables[name].plates for name in scope], strict=True)))

    def _round(self, candidates: list[str]) -> set[str]:
        """Eliminate candidates that share no factor. Returns them and their neighbours."""
        alike, touched = defaultdict(list), set[str]()
        for name in candidates:
            if name in touched:
                continue
            touched.update(clique := self._clique(name))
            rows = defaultdict(list)
            for factor in sorted(self._factors.pop(name)):
                rows[factor.stack, tuple(map(clique.index, factor.scope))].append(factor.row)
                for other in set(factor.scope) - {name}:
                    self._factors[other].remove(factor)
            operands = tuple((*key, len(some)) for key, some in rows.items())
            alike[operands].append((clique, list(rows.values())))
        for operands, members in alike.items():
            for slot, (stack, *_) in enumerate(operands):
                self._uses[stack].append([row for _, rows in members for row in rows[slot]])
            cliques = [clique for clique, _ in members]
            self._add(len(self._scopes), [clique[1:] for clique in cliques])
            self._scopes.append(cliques[0][1:])
            self._steps.append(_Step(cliques, operands))
        return touched

    def _forward(self, stacks: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """The factors that have no variable left, and the joint table of each step."""
        totals, joints, pieces = [], [], list[list[Tensor]]()

        def keep(stack: Tensor) -> None:
            scope, uses = self._scopes[len(pieces)], self._uses[len(pieces)]
            if not scope:
                totals.append(stack)
                return pieces.append([])
            plates = self._plates(scope)
            if dims := [d for d in range(-len(plates), 0) if plates[d] == 1 < stack.shape[d]]:
                stack = stack.sum(dims, keepdim=True)
            # One split has a gradient of linear cost, where an index per step would be quadratic.
            if (rows := [row for use in uses for row in use]) != sorted(rows):
                stack = stack[torch.tensor(rows, device=stack.device)]
            parts = stack.split_with_sizes(list(map(len, uses))) if uses[1:] else [stack]
            pieces.append(list(parts))

        for stack in stacks:
            keep(torch.where(stack > _IMPOSSIBLE, stack.double(), _IMPOSSIBLE))
        for cliques, operands in self._steps:
            terms = []
            for number, places, rows in operands:
                term = pieces[number].pop(0)
                term = term.unflatten(0, (-1, rows)).sum(1) if rows > 1 else term
                terms.append(_aligned(term, places, len(cliques[0])))
            joints.append(reduce(torch.add, terms))
            keep(joints[-1].logsumexp(1))
        return totals, joints


def _aligned(stack: Tensor, places: tuple[int, ...], width: int) -> Tensor:
    """A stack with each variable at its place among ``width`` dimensions."""
    stack = stack[(slice(None),) * (1 + len(places)) + (None,) * (width - len(places))]
    return stack.movedim(tuple(range(1, 1 + len(places))), tuple(1 + place for place in places))


def _picked(stacks: Mapping[int, Tensor], places: Sequence[tuple[int, int]]) -> Tensor:
    """The rows at some places, each a stack's number and a row of it."""
    starts, total = {}, 0
    for number in dict.fromkeys(number for number, _ in places):
        starts[number], total = total, total + len(stacks[number])
    joined = torch.cat([stacks[number] for number in starts])
    return joined[torch.tensor([starts[n] + row for n, row in places], device=joined.device)]
