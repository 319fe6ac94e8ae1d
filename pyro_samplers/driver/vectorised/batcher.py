"""Makes the like calls of many chains as one, or one by one if that fails."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch

from ...chains.history import Trace
from ...chains.runner import Runner, after_block, block_call, trace_of
from ...chains.state import ChainState
from ...compiler import call_each, signature
from ..chains import Chains
from .choice import first_line

Batch = dict[int, ChainState]  #: some chains, by their numbers


class Batcher:
    """Merges calls. The noise of a batch comes from its first chain's generator."""

    def __init__(self, chains: Chains) -> None:
        self.chains = chains
        self.runners = [Runner(chains.plan.compiled) for _ in chains.states]

    def run(self, batch: Batch, count: int) -> dict[int, tuple[ChainState, Trace]]:
        """Make ``count`` draws of each chain, a number that fits in one call."""
        # Chains that were tuned apart may have transitions of different shapes.
        groups, made = dict[Hashable, dict[int, Any]](), {}
        for number, chain in batch.items():
            function, *args = block_call(chain, count)
            self.runners[number].random_state = chain.random_state
            groups.setdefault(signature(tuple(args)), {})[number] = tuple(args)
        for group in groups.values():
            carries, blocks = zip(*self.call(function, group, is_random=True), strict=True)
            on_host = blocks if blocks[0].is_cpu else torch.stack(blocks).cpu()  # in one copy
            for number, *result in zip(group, carries, on_host, strict=True):
                chain, rows = after_block(batch[number], result, count)
                chain = chain._replace(random_state=self.runners[number].random_state)
                made[number] = chain, trace_of(chain, rows)
        return dict(sorted(made.items()))

    def call(
        self, function: Callable[..., Any], arguments: Mapping[int, Any], is_random: bool = False
    ) -> list[Any]:
        """Call a pure function with each chain's arguments, which have one ``signature``."""
        fault, device = "", self.chains.plan.target.device
        if self.chains.is_vectorised and len(arguments) > 1:
            first = self.runners[next(iter(arguments))]
            try:
                return first.call(call_each, function, list(arguments.values()), device)
            except Exception as error:  # if the fault is the model's, a lone chain raises it again
                fault = f"a batch failed: {first_line(error)}"
        results = [self.runners[n].call(function, *args) for n, args in arguments.items()]
        if fault and is_random:  # for good, since retries would select the noise that does not fail
            self.chains.note_batching(fault)
        return results
