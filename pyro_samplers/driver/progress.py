"""What the user sees of a run while it goes on: the bar, and the hook."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

from tqdm.auto import tqdm

from ..compiler import reporting_to
from ..kernels.buffer import as_dicts
from ..kernels.chain import warmup_draws
from ..target.dtypes import DrawDtypes
from .chains import Chains
from .chunks import Chunk, Chunks

_COMPILING = "Compiling{desc} [{elapsed}]"


@contextmanager
def compiling_bar() -> Iterator[None]:
    """Show the compiler's stage and the time so far, on a line that the run's bar replaces."""
    with ExitStack() as stack:
        line = cache(
            lambda: stack.enter_context(tqdm(bar_format=_COMPILING, leave=False, miniters=1))
        )

        def show(stage: str) -> None:
            line().set_description_str(f": {stage}", refresh=False)
            line().update()

        with reporting_to(show):
            yield


def with_bar(chunks: Chunks, chains: Chains, draws: int) -> Iterator[Chunk]:
    steps, count = chains.config.warmup_steps, len(chains.states)

    def done() -> int:
        pairs = zip(chains.warmup_steps_done, chains.counts, strict=True)
        return sum(steps + min(drawn, draws) if drawn else warmed for warmed, drawn in pairs)

    total, backend = count * (steps + draws), f"{chains.plan.backend} back end"
    pace: Any = {"miniters": 0, "smoothing": 0}  # so that the clock goes on during a long window
    with tqdm(total=total, initial=done(), desc="Warmup", postfix=backend, **pace) as bar:
        for chunk in chunks:
            if chunk:
                yield chunk
                if chains.is_vectorised and chunk.number < count - 1:
                    continue  # the rest of its batch is counted already
            bar.set_description("Sample" if any(chains.counts) else "Warmup", refresh=False)
            bar.update(done() - bar.n)


class Hook:
    """Calls the user's ``hook_fn`` for each step of warm-up and each draw, as Pyro does."""

    def __init__(self, function: Callable[..., Any], chains: Chains, sees_warmup: bool) -> None:
        self._function, self._chains, self._sees_warmup = function, chains, sees_warmup
        self._steps_shown = [state.warmup.steps_done for state in chains.states]
        self._dtypes: DrawDtypes | None = None
        self.failed_at = 0  #: if it raised at a draw, the length of the chain with that draw

    def show(self, chunk: Chunk) -> None:
        chains, (number, chain, layout, values, _) = self._chains, chunk
        kernel, suffix = chains.config.kernel, f" [{number}]" if len(chains.states) > 1 else ""
        if self._dtypes is None:
            self._dtypes = DrawDtypes(layout, chains.plan.target.drawn_discrete)
            self._dtypes.wide |= chains.dtypes(chains.shortest).wide
        first, self._steps_shown[number] = self._steps_shown[number], chain.warmup.steps_done
        if self._sees_warmup and first < chain.warmup.steps_done:
            if not chain.warmup.schedule:
                self._dtypes.note(chains.plan.completed(chain.warmup.last_values))
            blocks = warmup_draws(chains.sampler, chain, chain.warmup.steps_done - first)
            draws = (params for block in blocks for params in as_dicts(self._dtypes, block))
            for step, params in enumerate(draws, first):
                self._function(kernel, params, "Warmup" + suffix, step)
        self._dtypes.note(values)
        first = chain.history.length - len(values)
        for step, params in enumerate(as_dicts(self._dtypes, values), first):
            self.failed_at = step + 1
            self._function(kernel, params, "Sample" + suffix, step)
        self.failed_at = 0
