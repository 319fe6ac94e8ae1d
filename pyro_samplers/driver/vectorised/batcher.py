"""Makes the like calls of many chains as one, or one by one if that fails."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ...chains.chain import Chain
from ...compiler import Forecast, call_each, signature
from ...kernels import Plan
from ...kernels.run import ChainRun
from .relay import Relay

_LEAST_BATCH = 3
_MOST_THREADS = 512


class _Call(NamedTuple):
    chain: Chain
    function: Callable[..., Any]
    args: tuple[Any, ...]

    @property
    def kind(self) -> Hashable:
        """Warm-up may give two chains transitions of different shapes, which cannot be stacked."""
        return self.function, signature(self.args)


class Batcher:
    """The noise of a batch comes from its first chain's generator, in a row for each chain."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._forecasts: dict[Hashable, Forecast] = {}

    def warm_up(self, runs: Sequence[ChainRun]) -> Iterator[None]:
        """Each chain follows its own schedule. Yields after each call, to show progress."""
        for start in range(0, len(runs), _MOST_THREADS):
            yield from self._warm_up(runs[start : start + _MOST_THREADS])
        if runs and self.plan.is_vectorised:
            _share_thinning(runs)

    def draw(self, runs: Sequence[ChainRun], count: int) -> list[Any]:
        """As ``run.draw(count)`` for each, with a count that fits in one block."""
        groups: dict[Hashable, dict[ChainRun, _Call]] = {}
        for run in runs:
            function, *args = run.chain.block_call(count)
            call = _Call(run.chain, function, tuple(args))
            groups.setdefault(call.kind, {})[run] = call
        values = {}
        for group in groups.values():
            carries, blocks = zip(*self._make(list(group.values()), self._guessing), strict=True)
            on_host = blocks if blocks[0].is_cpu else torch.stack(blocks).cpu()  # in one copy
            for run, *result in zip(group, carries, on_host, strict=True):
                values[run] = run.record(run.chain.trace_of(run.chain.take(result, count)))
        return [values[run] for run in runs]

    def _warm_up(self, runs: Sequence[ChainRun]) -> Iterator[None]:
        # The kind of call that came up first goes first, so that slow chains catch up.
        waiting: dict[Hashable, dict[Relay, _Call]] = {}
        relays = {Relay(run.warm_up): run.chain for run in runs}

        def resume(relay: Relay, result: Any) -> None:
            if request := relay.resume(result):
                call = _Call(relays[relay], *request)
                waiting.setdefault(call.kind, {})[relay] = call

        try:
            for relay, chain in relays.items():
                chain.relay = relay.ask
                resume(relay, None)
            while kind := next((kind for kind in waiting if waiting[kind]), None):
                group, waiting[kind] = waiting[kind], {}
                results = self._make(list(group.values()), self._together)
                for relay, result in zip(group, results, strict=True):
                    resume(relay, result)
                yield
        finally:
            for relay, chain in relays.items():
                relay.close()
                chain.relay = None

    def _make(self, calls: list[_Call], batched: Callable[[list[_Call]], list[Any]]) -> list[Any]:
        fault = ""
        if self.plan.is_vectorised and len(calls) >= _LEAST_BATCH:
            try:
                return batched(calls)
            except Exception as error:  # if the fault is the model's, a lone chain raises it again
                fault = f"a batch failed: {first_line(error)}"
        results = [chain.call_here(function, *args) for chain, function, args in calls]
        if fault:  # for good, since to retry would keep selecting the noise that does not fail
            self.plan.note_batching(False, fault)
        return results

    def _together(self, calls: list[_Call], forecast: Forecast | None = None) -> list[Any]:
        (first, function, _), arguments = calls[0], [call.args for call in calls]
        return first.call_here(call_each, function, arguments, self.plan.target.device, forecast)

    def _guessing(self, calls: list[_Call]) -> list[Any]:
        """Once tuning is frozen, a block's loops are about as long as the last block's."""
        first, kind, device = calls[0].chain, calls[0].kind, self.plan.target.device
        if device.type == "cpu":  # where asking costs nothing
            return self._together(calls)
        random_state, forecast = first.random_state, self._forecasts.get(kind, Forecast(device))
        results = self._together(calls, forecast)
        if not forecast.held():
            first.random_state, forecast = random_state, Forecast(device)
            results = self._together(calls, forecast)
        self._forecasts[kind] = forecast.following()
        return results


def _share_thinning(runs: Sequence[ChainRun]) -> None:
    """A batch pays for its largest thinning, and the largest of many estimates is mostly noise."""
    ranked = sorted(runs, key=lambda run: run.warmup.autocorrelation_time)
    typical = ranked[3 * len(ranked) // 4]
    thinning, time = typical.chain.thinning, typical.warmup.autocorrelation_time
    for run in runs:
        run.chain.thinning, run.warmup.autocorrelation_time = thinning, time


def first_line(error: Exception) -> str:
    return str(error).partition("\n")[0].partition(". ")[0] or type(error).__name__
