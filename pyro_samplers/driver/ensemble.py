"""The chains of one run and their draws, kept so that the run can go on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..compiler import NotCompilable
from ..kernels import Kernel
from ..kernels.base import check_saved
from ..kernels.coverage import coverage_concerns
from ..kernels.mark import Mark
from ..kernels.run import ChainRun, concerns
from ..target import PYRO_LOCK, Layout
from .turns import Turn
from .vectorised import planned

_PROBED_IN_A_BATCH = 4  # chains, since each looks for gaps in its proposal alone


@dataclass(frozen=True)
class Recipe:
    """All that determines a run's chains, so that another process can make the same ones."""

    kernel: Kernel
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    starts: Sequence[Any]  #: for each chain, its initial params or None
    warmup_steps: int
    saved: Sequence[str] | None
    random_state: Tensor  #: of torch's generator, from which seeds and starts are drawn
    fallback: str = ""  #: why native code was given up in warm-up, if it was
    vectorize: bool | None = False  #: None to decide by the model and the number of chains


class Ensemble:
    """Each chain has a mark once it has drawn, and its draws up to that mark are kept."""

    def __init__(self, recipe: Recipe) -> None:
        """Torch's generator must be in the recipe's state."""
        self.recipe = recipe
        args = [arg.detach() if torch.is_tensor(arg) else arg for arg in recipe.args]
        self.plan = planned(recipe.kernel, args, recipe.kwargs, recipe.starts, recipe.vectorize)
        whole = self.plan.target.constrained
        check_saved(recipe.saved, whole)
        #: Of the sites whose draws are kept.
        self.layout = whole
        if recipe.saved is not None:
            shapes = {name: whole.shapes[name] for name in recipe.saved}
            self.layout = Layout(shapes, whole.dtypes, whole.device)
        if recipe.fallback:
            self.plan.fall_back(NotCompilable(recipe.fallback))
        self.runs = [ChainRun(self.plan, start, recipe.warmup_steps) for start in recipe.starts]
        self.marks: list[Mark | None] = [None] * len(self.runs)
        self.kept: dict[str, Tensor] = {}  #: (chain, draw, ...), with room to spare
        self._room = 0

    @staticmethod
    def replayed(recipe: Recipe) -> Ensemble:
        with PYRO_LOCK, torch.random.fork_rng(devices=[]):
            torch.set_rng_state(recipe.random_state)
            return Ensemble(recipe)

    def on_torch(self, error: NotCompilable) -> Ensemble:
        """The same run from its start, without native code."""
        return Ensemble.replayed(replace(self.recipe, fallback=str(error) or "it failed"))

    def count(self, chain: int) -> int:
        mark = self.marks[chain]
        return mark.history.count if mark else 0

    @property
    def counts(self) -> list[int]:
        return [self.count(chain) for chain in range(len(self.runs))]

    def reserve(self, total: int) -> None:
        """Make room for ``total`` draws in each chain."""
        if total <= self._room:
            return
        kept, used = {}, max(self.counts)
        for name, shape in self.layout.shapes.items():
            size, dtype = (len(self.runs), total, *shape), self.layout.dtypes[name]
            kept[name] = torch.empty(size, dtype=dtype, device="cpu")
            if used:
                kept[name][:, :used] = self.kept[name][:, :used]
        self.kept, self._room = kept, total

    def accept(self, turn: Turn) -> None:
        end = turn.mark.history.count
        rows, values = slice(end - len(turn.values), end), torch.from_numpy(turn.values)
        for name, kept in self.kept.items():
            draws = kept[turn.chain, rows]
            draws.copy_(values[:, turn.layout.spans[name]].reshape(draws.shape))
        self.marks[turn.chain] = turn.mark  # last, so that Ctrl-C takes all of a turn or none

    def rewind(self) -> None:
        """Put each chain at its mark, which it has passed if it was interrupted."""
        for run, mark in zip(self.runs, self.marks, strict=True):
            if mark:
                mark.restore(run)

    def concerns(self, count: int) -> list[str]:
        """What to warn of, given the first ``count`` draws of each chain."""
        is_vectorised, found = self.plan.is_vectorised, []
        if self.recipe.vectorize and not is_vectorised:
            found.append(f"vectorize=True was given up: {self.recipe.kernel.backend_reason}.")
        probed = self.runs[: _PROBED_IN_A_BATCH if is_vectorised else None]
        gaps = (coverage_concerns(run, count) for run in probed)
        return found + next(filter(None, gaps), []) + concerns(self.runs, count)

    def samples(self, count: int) -> dict[str, Tensor]:
        return {n: x[:, :count].contiguous().to(self.layout.device) for n, x in self.kept.items()}
