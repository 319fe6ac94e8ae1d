"""Proposals built on a Student-t that warm-up fits on the unconstrained scale."""

from __future__ import annotations

from .. import options
from ..transitions import CrankNicolsonMove, StepSize, Transition
from ..transitions.independent import StudentProposal
from ..transitions.student import Student
from .base import BaseProposal, LearnedProposal, Scope


class Fitted(LearnedProposal):
    """Independent draws from the fitted Student-t. Warm-up chooses ``df`` unless it is given."""

    def __init__(self, df: float | None = None) -> None:
        self.df = None if df is None else options.positive("df", df)

    def as_distribution(self, scope: Scope) -> StudentProposal:
        return StudentProposal(scope.block, Student.standard(scope.example, self.df))


class CrankNicolson(BaseProposal):
    """A local move that would leave the fitted Student-t invariant, with a learned length.

    In many dimensions it goes much further than a random walk. Heavy tails cost it little, and
    bring it back from the posterior's own.
    """

    continuous = True

    def __init__(self, df: float = 3.0) -> None:
        self.df = options.positive("df", df)

    def transition(self, scope: Scope) -> Transition:
        student = Student.standard(scope.example, self.df)
        beta = StepSize.seeking(0.7, target=0.3, ceiling=1.0)
        return scope.rule(CrankNicolsonMove(scope.block, student, beta))
