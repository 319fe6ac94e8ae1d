"""Makes the like calls of many chains as one, or one by one if that fails."""

from __future__ import annotations

from collections.abc import Callable, Generator, Hashable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from ...chains.runner import Runner, after_block, block_call, capacity, trace_of
from ...chains.state import ChainState
from ...compiler import Forecast, call_each, signature
from ...kernels.chain import recorded, warmup
from ..chains import Chains
from ..chunks import Chunk, Chunks
from .choice import first_line
from .relay import Relay

_LEAST_BATCH = 3
_MOST_THREADS = 512
_TRANSITIONS_PER_CHUNK = 64


def as_a_batch(chains: Chains, draws: int) -> Chunks:
    """Bring each chain to ``draws``. A batch is accepted whole, so no checkpoint splits one."""
    batcher = Batcher(chains)
    chunks = yield from batcher.warm_up()
    while True:
        for chunk in chunks:
            chains.accept(chunk)
        yield from chunks
        if (least := min(counts := chains.counts)) >= draws:
            return
        most = _TRANSITIONS_PER_CHUNK // max(chain.thinning for chain in chains.states)
        most = min(max(most, 1), capacity(chains.states[0]))
        end = min(least + most, draws, *[count for count in counts if count > least])
        behind = [number for number, count in enumerate(counts) if count == least]
        chunks = batcher.draw(behind, end - least)


class _Call(NamedTuple):
    runner: Runner
    function: Callable[..., Any]
    args: tuple[Any, ...]

    @property
    def kind(self) -> Hashable:
        """Warm-up may give two chains transitions of different shapes, which cannot be stacked."""
        return self.function, signature(self.args)


class Batcher:
    """Merges calls. The noise of a batch comes from its first chain's generator."""

    def __init__(self, chains: Chains) -> None:
        self.chains, self.target = chains, chains.plan.target
        self._runners = [Runner(chains.plan.compiled) for _ in chains.states]
        self._forecasts: dict[Hashable, Forecast] = {}

    def warm_up(self) -> Generator[None, None, list[Chunk]]:
        """Each chain follows its own schedule. Yields after each call, to show progress."""
        states = dict(enumerate(self.chains.states))
        states = {number: chain for number, chain in states.items() if chain.warmup.schedule}
        numbers, layout = list(states), self.target.drawn
        for start in range(0, len(numbers), _MOST_THREADS):
            yield from self._warm_up(states, numbers[start : start + _MOST_THREADS])
        if states and self.chains.is_vectorised:
            states = _with_shared_thinning(states)
        none = np.empty((0, layout.size))
        return [Chunk(number, chain, layout, none) for number, chain in states.items()]

    def draw(self, numbers: list[int], count: int) -> list[Chunk]:
        """Make ``count`` draws of each chain, a number that fits in one call."""
        states, groups, chunks = self.chains.states, dict[Hashable, dict[int, _Call]](), []
        for number in numbers:
            function, *args = block_call(states[number], count)
            self._runners[number].random_state = states[number].random_state
            call = _Call(self._runners[number], function, tuple(args))
            groups.setdefault(call.kind, {})[number] = call
        for group in groups.values():
            carries, blocks = zip(*self._make(list(group.values()), self._guessing), strict=True)
            on_host = blocks if blocks[0].is_cpu else torch.stack(blocks).cpu()  # in one copy
            for number, *result in zip(group, carries, on_host, strict=True):
                chain, rows = after_block(states[number], result, count)
                trace = trace_of(chain, rows)
                chain, draws = recorded(self.chains.sampler, chain, trace, self._runners[number])
                chunks.append(Chunk(number, chain, self.target.drawn, draws))
        return sorted(chunks, key=lambda chunk: chunk.number)

    def _warm_up(self, states: dict[int, ChainState], numbers: list[int]) -> Iterator[None]:
        def follow_schedule(number: int) -> None:
            while states[number].warmup.schedule:
                states[number] = warmup(states[number], self._runners[number])
                self.chains.warmup_steps_done[number] = states[number].warmup.steps_done

        # The kind of call that came up first goes first, so that slow chains catch up.
        waiting: dict[Hashable, dict[Relay, _Call]] = {}
        relays = {Relay(partial(follow_schedule, n)): self._runners[n] for n in numbers}

        def resume(relay: Relay, result: Any) -> None:
            if request := relay.resume(result):
                call = _Call(relays[relay], *request)
                waiting.setdefault(call.kind, {})[relay] = call

        try:
            for relay, runner in relays.items():
                runner.relay = relay.ask
                resume(relay, None)
            while kind := next((kind for kind in waiting if waiting[kind]), None):
                group, waiting[kind] = waiting[kind], {}
                results = self._make(list(group.values()), self._together)
                for relay, result in zip(group, results, strict=True):
                    resume(relay, result)
                yield
        finally:
            for relay, runner in relays.items():
                relay.close()
                runner.relay = None

    def _make(self, calls: list[_Call], batched: Callable[[list[_Call]], list[Any]]) -> list[Any]:
        fault = ""
        if self.chains.is_vectorised and len(calls) >= _LEAST_BATCH:
            try:
                return batched(calls)
            except Exception as error:  # if the fault is the model's, a lone chain raises it again
                fault = f"a batch failed: {first_line(error)}"
        results = [runner.call_here(function, *args) for runner, function, args in calls]
        if fault:  # for good, since to retry would keep selecting the noise that does not fail
            self.chains.note_batching(fault)
        return results

    def _together(self, calls: list[_Call], forecast: Forecast | None = None) -> list[Any]:
        (first, function, _), arguments = calls[0], [call.args for call in calls]
        return first.call_here(call_each, function, arguments, self.target.device, forecast)

    def _guessing(self, calls: list[_Call]) -> list[Any]:
        """Once tuning is frozen, a block's loops are about as long as the last block's."""
        first, kind, device = calls[0].runner, calls[0].kind, self.target.device
        if device.type == "cpu":  # where asking costs nothing
            return self._together(calls)
        random_state, forecast = first.random_state, self._forecasts.get(kind, Forecast(device))
        results = self._together(calls, forecast)
        if not forecast.held():
            first.random_state, forecast = random_state, Forecast(device)
            results = self._together(calls, forecast)
        self._forecasts[kind] = forecast.following()
        return results


def _with_shared_thinning(states: Mapping[int, ChainState]) -> dict[int, ChainState]:
    """A batch pays for its largest thinning, and the largest of many estimates is mostly noise."""
    ranked = sorted(states.values(), key=lambda chain: chain.warmup.autocorrelation_time)
    typical = ranked[3 * len(ranked) // 4]
    time = typical.warmup.autocorrelation_time
    return {
        number: chain._replace(thinning=typical.thinning).noting(autocorrelation_time=time)
        for number, chain in states.items()
    }
