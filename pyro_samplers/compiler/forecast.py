"""Guesses how long a batch's loops are, so that the host need not wait for the device to say.

A call that guessed too few passes is void. Its noise does not depend on the guesses, so making it
again from the same seed, without them, gives just what a call that never guessed would have.
"""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

Place = tuple[int, ...]  #: a loop's rank among those beside it, after those of the enclosing loops

_LEAST_USE = 0.7  # of a guess's passes


class Forecast:
    """The lengths of the loops in one call of a batch.

    It follows ``guesses`` if there are any, and otherwise learns some.
    """

    def __init__(self, device: torch.device, guesses: dict[Place, int] | None = None) -> None:
        self._device, self._guesses = device, guesses
        self._seen: dict[Place, list[int]] = defaultdict(list)
        self._draws_noise = False
        self._unfinished: list[Tensor] = []

    def guess(self, place: Place) -> int | None:
        return None if self._guesses is None else self._guesses.get(place, 0)

    @contextmanager
    def watching(self, place: Place, rows: list) -> Iterator[None]:
        """A context around a loop that makes as many passes as it needs, with a row for each."""
        before = self._generators()
        yield
        self._seen[place].append(len(rows))
        self._draws_noise |= not all(map(torch.equal, before, self._generators()))

    def note(self, unfinished: Tensor) -> None:
        """Note for each member whether a guess stopped it early."""
        self._unfinished.append(unfinished.any())

    def held(self) -> bool:
        """Whether the guesses held. This is the one read from the device."""
        return not (self._unfinished and torch.stack(self._unfinished).any())

    def following(self) -> Forecast:
        """The forecast for the next call.

        Loops whose lengths vary much are better asked than guessed.
        """
        if self._guesses is not None:
            return Forecast(self._device, self._guesses)
        is_steady = all(statistics.fmean(x) >= _LEAST_USE * max(x) for x in self._seen.values())
        guesses = {place: max(passes) for place, passes in self._seen.items()}
        return Forecast(self._device, guesses if is_steady and not self._draws_noise else None)

    def _generators(self) -> tuple[Tensor, Tensor]:
        module = torch.get_device_module(self._device)
        return torch.get_rng_state(), module.get_rng_state(self._device)
