"""Holds chains back in warm-up until the first can lend them its learned coordinates."""

from __future__ import annotations

from collections.abc import Mapping

from ..chains.state import ChainState
from ..warmup.sharing import borrowing, is_at, may_borrow, may_lend

#: The number of a copy of the first chain, which repeats its warm-up as far as the lending.
REPLAY = -1


class Lending:
    """What the first chain has to lend, and the chains that wait for it.

    If that chain runs elsewhere, or is past lending as after a checkpoint, a copy of its ``start``
    learns the same again. So the draws do not depend on how a run is split.
    """

    def __init__(self, chains: Mapping[int, ChainState], start: ChainState) -> None:
        will_lend = 0 in chains and may_lend in chains[0].warmup.schedule
        self._replay = {} if will_lend else {REPLAY: start}
        self._lender: ChainState | None = None
        self._held: dict[int, ChainState] = {}

    def released(self, number: int, chain: ChainState) -> dict[int, ChainState]:
        """The chains that may go on, now that one has got this far."""
        if number > 0 and is_at(chain, may_borrow):
            if self._lender:
                return {number: borrowing(chain, self._lender)}
            self._held[number] = chain
            replay, self._replay = self._replay, {}
            return replay
        if number > 0 or not is_at(chain, may_lend):
            return {number: chain}
        self._lender = chain
        others = {n: borrowing(held, chain) for n, held in self._held.items()}
        return others if number == REPLAY else {number: chain} | others
