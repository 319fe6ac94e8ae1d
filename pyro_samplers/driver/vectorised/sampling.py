"""Brings the chains of a batch through warm-up, and then through blocks of draws."""

from __future__ import annotations

import numpy as np

from ...chains.runner import capacity
from ...kernels.chain import recorded
from ..chains import Chains
from ..chunks import Chunk, Chunks
from .batcher import Batcher
from .warmup import warm_up

_TRANSITIONS_PER_CHUNK = 64


def as_a_batch(chains: Chains, draws: int) -> Chunks:
    """Bring each chain to ``draws``. A batch is accepted whole, so no checkpoint splits one."""
    batcher, layout = Batcher(chains), chains.plan.target.drawn
    warm = yield from warm_up(batcher)
    chunks = [Chunk(n, warm[n], layout, np.empty((0, layout.size))) for n in sorted(warm)]
    while True:
        for chunk in chunks:
            chains.accept(chunk)
        yield from chunks
        if (least := min(counts := chains.counts)) >= draws:
            return
        most = _TRANSITIONS_PER_CHUNK // max(chain.thinning for chain in chains.states)
        most = min(max(most, 1), capacity(chains.states[0]))
        end = min(least + most, draws, *[count for count in counts if count > least])
        behind = {n: chains.states[n] for n, count in enumerate(counts) if count == least}
        chunks = []
        for number, (chain, trace) in batcher.run(behind, end - least).items():
            chain, values = recorded(chains.sampler, chain, trace, batcher.runners[number])
            chunks.append(Chunk(number, chain, layout, values))
