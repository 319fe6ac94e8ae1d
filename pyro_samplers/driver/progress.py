"""What the user sees of a run while it goes on: the bar, and the hook."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from tqdm.auto import tqdm

from ..kernels.feed import as_dicts, warmup_dicts
from ..target.dtypes import DrawDtypes
from .ensemble import Ensemble
from .turns import Turn


def shown(turns: Iterator[Turn | None], ensemble: Ensemble, draws: int) -> Iterator[Turn]:
    steps, runs = ensemble.recipe.warmup_steps, ensemble.runs

    def done() -> int:
        return sum(
            steps + min(count, draws) if count else min(run.warmup.draws_made, steps)
            for run, count in zip(runs, ensemble.counts, strict=True)
        )

    total, backend = len(runs) * (steps + draws), f"{ensemble.plan.backend} back end"
    with tqdm(total=total, initial=done(), desc="Warmup", postfix=backend) as bar:
        for turn in turns:
            if turn:
                yield turn
                if ensemble.plan.is_vectorised and turn.chain < len(runs) - 1:
                    continue  # the rest of its batch is counted already
            bar.set_description("Sample" if any(ensemble.counts) else "Warmup", refresh=False)
            bar.update(done() - bar.n)


class Hook:
    """Calls the user's ``hook_fn`` for each draw, as Pyro's driver does."""

    def __init__(self, function: Callable[..., Any], ensemble: Ensemble) -> None:
        self._function, self._ensemble = function, ensemble
        self._dtypes: DrawDtypes | None = None
        self.failed_at = 0  #: if it raised at a draw, the length of the chain with that draw

    def show(self, turn: Turn) -> None:
        runs, kernel = self._ensemble.runs, self._ensemble.recipe.kernel
        run, suffix = runs[turn.chain], f" [{turn.chain}]" if len(runs) > 1 else ""
        first = turn.mark.history.count - len(turn.values)
        if self._dtypes is None:
            self._dtypes = DrawDtypes(turn.layout, run.plan.target.discrete)
            self._dtypes.wide |= self._ensemble.dtypes(self._ensemble.shortest).wide
        if first == 0 and run.history.count:  # an executor keeps the draws of warm-up to itself
            for step, params in enumerate(warmup_dicts(run, self._dtypes)):
                self._function(kernel, params, "Warmup" + suffix, step)
        self._dtypes.note(turn.values)
        for step, params in enumerate(as_dicts(self._dtypes, turn.values), first):
            self.failed_at = step + 1
            self._function(kernel, params, "Sample" + suffix, step)
        self.failed_at = 0
