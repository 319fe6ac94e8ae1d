"""The chains of one run and their draws, kept so that the run can go on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..chains.problem import Restart
from ..compiler import NotCompilable, precisely
from ..kernels import Kernel
from ..kernels.base import check_saved
from ..kernels.coverage import coverage_concerns
from ..kernels.mark import Mark
from ..kernels.run import ChainRun, concerns, verify
from ..target import PYRO_LOCK, Layout
from ..target.dtypes import DrawDtypes, narrowed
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
    fallback: str = ""  #: why native code was given up, if it was
    vectorize: bool | None = False  #: None to decide by the model and the number of chains
    remedies: tuple[str, ...] = ()  #: those that an earlier attempt found the model to need
    transforms: Mapping[str, Any] = field(default_factory=dict)  #: of a potential_fn's draws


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
        if missing := [name for name in recipe.remedies if name not in self.plan.remedies]:
            self.plan.recover(Restart(*missing))
        self.runs = [ChainRun(self.plan, start, recipe.warmup_steps) for start in recipe.starts]
        self.marks: list[Mark | None] = [None] * len(self.runs)
        #: The flat values, unrounded, by chain and draw and with room to spare.
        self.kept = np.empty((len(self.runs), 0, self.layout.size))
        self.verified = self.counts  #: those at the last check of native code
        self._room, self._is_fresh = 0, True

    @staticmethod
    def replayed(recipe: Recipe) -> Ensemble:
        with PYRO_LOCK, torch.random.fork_rng(devices=[]):
            torch.set_rng_state(recipe.random_state)
            return Ensemble(recipe)

    def restarted(self, error: BaseException) -> Ensemble | None:
        """The same run from its start, if there is a way to make it without that error."""
        recipe = self.recipe
        if isinstance(error, Restart):
            return Ensemble.replayed(replace(recipe, remedies=recipe.remedies + error.args))
        if isinstance(error, NotCompilable) and self.plan.problem.native:
            return Ensemble.replayed(replace(recipe, fallback=str(error) or "it failed"))
        return None

    def verify(self) -> None:
        """Hold native code to torch at the draws so far, or raise ``CompilerFault``."""
        if self.verified != self.counts:
            verify(self.plan.problem, [mark.history for mark in self.marks if mark])
            self.verified = self.counts

    def count(self, chain: int) -> int:
        mark = self.marks[chain]
        return mark.history.count if mark else 0

    @property
    def counts(self) -> list[int]:
        return [self.count(chain) for chain in range(len(self.runs))]

    @property
    def shown(self) -> list[int]:
        """The chains that have drawn, or all if none has."""
        chains = range(len(self.runs))
        return [chain for chain in chains if self.marks[chain]] or list(chains)

    @property
    def shortest(self) -> int:
        return min(map(self.count, self.shown))

    def reserve(self, total: int) -> None:
        """Make room for ``total`` draws in each chain."""
        if total <= self._room:
            return
        kept, used = np.empty((len(self.runs), total, self.layout.size)), max(self.counts)
        kept[:, :used] = self.kept[:, :used]
        self.kept, self._room = kept, total

    def accept(self, turn: Turn) -> None:
        end = turn.mark.history.count
        rows = self.kept[turn.chain, end - len(turn.values) : end]
        for name, span in self.layout.spans.items():
            rows[:, span] = turn.values[:, turn.layout.spans[name]]
        self.marks[turn.chain] = turn.mark  # last, so that Ctrl-C takes all of a turn or none

    def rewind(self) -> None:
        """Put each chain at its mark, which it has passed if it was interrupted."""
        for run, mark in zip(self.runs, self.marks, strict=True):
            if mark:
                mark.restore(run)

    def resume(self) -> None:
        """Make the chains ready to draw. One that was stopped short of a mark begins again."""
        if not self._is_fresh and not all(self.marks):
            fresh = Ensemble.replayed(self.recipe)
            if not any(self.marks):
                self.plan = fresh.plan
            triples = zip(self.marks, self.runs, fresh.runs, strict=True)
            self.runs = [old if mark else new for mark, old, new in triples]
        self._is_fresh = False
        self.rewind()

    def concerns(self, count: int) -> list[str]:
        """What to warn of, given the first ``count`` draws of each chain."""
        is_vectorised, found = self.plan.is_vectorised, []
        if self.recipe.vectorize and not is_vectorised:
            found.append(f"vectorize=True was given up: {self.recipe.kernel.backend_reason}.")
        probed = self.runs[: _PROBED_IN_A_BATCH if is_vectorised else None]
        gaps = (coverage_concerns(run, count) for run in probed)
        return found + next(filter(None, gaps), []) + concerns(self.runs, count)

    def dtypes(self, count: int) -> DrawDtypes:
        """As the first ``count`` draws call for."""
        dtypes = DrawDtypes(self.layout, self.plan.target.discrete)
        dtypes.note(self._values(count))
        return dtypes

    def samples(self, count: int) -> dict[str, Tensor]:
        """The first ``count`` draws of the chains that are shown."""
        sites = self.dtypes(count).split(self._values(count))
        sites = {name: draws.to(self.layout.device) for name, draws in sites.items()}
        return sites | self.transformed(self._values(count))

    def transformed(self, values: np.ndarray) -> dict[str, Tensor]:
        """The sites of a ``potential_fn`` that have transforms, mapped back through them."""
        layout, transforms, sites = self.layout, self.recipe.transforms, {}
        for name in layout.shapes.keys() & transforms.keys():
            draws = torch.tensor(values[..., layout.spans[name]], device=layout.device)
            draws = draws.reshape(*values.shape[:-1], *layout.shapes[name])
            inverse = partial(_inverse, transforms[name], layout.dtypes[name])
            sites[name] = precisely(inverse, draws)[1]
        return narrowed(sites, layout.dtypes, values.ndim - 1)

    def _values(self, count: int) -> np.ndarray:
        return self.kept[slice(None) if all(self.marks) else self.shown, :count]


def _inverse(transform: Any, dtype: torch.dtype, draws: Tensor) -> Tensor:
    return transform.inv(draws.to(dtype)).double()
