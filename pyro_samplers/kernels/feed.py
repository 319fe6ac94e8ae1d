"""Serves one chain to Pyro's driver a draw at a time, from blocks made ahead."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np
from torch import Tensor

from ..chains.problem import Restart
from ..compiler import NotCompilable
from ..proposals.custom import Sites
from ..target.dtypes import DrawDtypes
from .plan import Params, Plan
from .run import ChainRun, one_blas_thread

_LONGEST_QUICK_LIST = 64


def as_dicts(dtypes: DrawDtypes, values: np.ndarray) -> Iterator[Sites]:
    sites = dtypes.split(values)
    rows = zip(*[x.to(dtypes.layout.device).unbind() for x in sites.values()], strict=True)
    return (dict(zip(sites, row, strict=True)) for row in rows)


def warmup_dicts(run: ChainRun, dtypes: DrawDtypes) -> Iterator[Sites]:
    """One draw for each step of warm-up, picked evenly from those that it made."""
    values = run.warmup.draws()
    dtypes.note(values[len(values) * 3 // 4 :])
    rows = np.linspace(len(values) - 1, 0, run.warmup.steps).astype(int)[::-1]
    for start in range(0, len(rows), run.chain.capacity):
        yield from as_dicts(dtypes, values[rows[start : start + run.chain.capacity]])


class Feed:
    def __init__(self, plan: Plan, initial_params: Params | None, warmup_steps: int) -> None:
        self.run = ChainRun(plan, initial_params, warmup_steps)
        self.layout = plan.target.constrained
        self.start = self.layout.unpack(self.run.chain.state.values.clone())
        self._dtypes = DrawDtypes(self.layout, plan.target.discrete)
        self.served = -warmup_steps  # so it counts the draws after warm-up
        self._initial_params = initial_params
        self._ahead: Iterator[Sites] = iter(())
        self._warm = False
        self._streak = 0  # draws since the caller last moved the chain
        is_small = self.layout.size <= _LONGEST_QUICK_LIST * len(self.layout.shapes)
        self._contents: Callable[[Tensor], object] = Tensor.tolist if is_small else _as_bytes
        self._remember(self.start)

    def after(self, params: Params) -> Sites:
        if not self._is_last(params):
            self.run.move_to(self.layout.checked_pack(params, "params").detach())
            self.run.history.truncate(max(self.served, 0))
            self._ahead, self._streak = iter(()), 0
        draw = next(self._ahead, None)
        if draw is None:
            with one_blas_thread():
                self._ahead = self._more()
            draw = next(self._ahead)
        self.served += 1
        self._streak += 1
        self._remember(draw)
        return draw

    def _more(self) -> Iterator[Sites]:
        if not self._warm:
            self._warm_up()
            if self.served < 0:
                return warmup_dicts(self.run, self._dtypes)
        if self.served < 0:
            return as_dicts(self._dtypes, self.run.chain.run(1).states.values)
        # The driver does not say how many draws it wants, so blocks grow with what it has taken.
        ahead = min(self._streak, self.served) // 4 if self.run.plan.problem.native else 0
        values = self.run.draw(min(1 + ahead, self.run.chain.capacity))
        self._dtypes.note(values)
        return as_dicts(self._dtypes, values)

    def _warm_up(self) -> None:
        plan, values = self.run.plan, self.run.chain.state.values
        while not self._warm:
            try:
                self.run.warm_up()
                # Now, since draws that Pyro has taken cannot be made again through torch.
                plan.problem.verify(self.run.warmup.last_positions().numpy(force=True))
                self._warm = True
            except (NotCompilable, Restart) as error:
                plan.recover(error)
                self.run = ChainRun(plan, self._initial_params, self.run.warmup.steps)
                self.run.move_to(values)

    def _remember(self, params: Sites) -> None:
        self._last = list(map(self._contents, params.values()))

    def _is_last(self, params: Params) -> bool:
        """Go by values, since a write through NumPy or ``.data`` leaves no other trace."""
        try:
            return [self._contents(params[name]) for name in self.layout.shapes] == self._last
        except (KeyError, TypeError):  # not a tensor for each site
            return False


def _as_bytes(tensor: Tensor) -> bytes:
    return Tensor.numpy(tensor, force=True).tobytes()
