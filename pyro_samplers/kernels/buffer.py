"""Serves one chain to Pyro's driver a draw at a time, from blocks made ahead."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

import numpy as np
from torch import Tensor

from ..chains.backend import Restart
from ..chains.compiled_model import first_finite
from ..chains.runner import Runner, capacity, one_blas_thread
from ..compiler import NotCompilable
from ..target import Sites
from ..target.dtypes import DrawDtypes
from ..warmup.schedule import last_positions
from .chain import init, sample, warmup, warmup_draws
from .plan import Params
from .sampler import Sampler

_LONGEST_QUICK_LIST = 64
_DOUBLED_UP_TO = 48  # draws in a block, since each has a fixed cost; later ones grow by a quarter


def as_dicts(dtypes: DrawDtypes, values: np.ndarray) -> Iterator[Sites]:
    """Each row of flat values as a dict of sites."""
    sites = dtypes.split(values)
    rows = zip(*[x.to(dtypes.layout.device).unbind() for x in sites.values()], strict=True)
    return (dict(zip(sites, row, strict=True)) for row in (rows if sites else [()] * len(values)))


class DrawBuffer:
    """A chain, and those of its draws that Pyro's driver has not asked for yet."""

    def __init__(self, sampler: Sampler, initial_params: Params | None, warmup_steps: int) -> None:
        self.sampler, self.chain = sampler, init(sampler, initial_params, warmup_steps)
        self.layout, values = sampler.plan.target.drawn, self.chain.state.values
        first = sampler.plan.completed(values.numpy(force=True)[None])[0]
        self.start = self.layout.unpack(values.new_tensor(first))
        self.served = -warmup_steps  # so it counts the draws after warm-up
        self._runner, self._initial_params = Runner(sampler.plan.compiled), initial_params
        self._dtypes = DrawDtypes(self.layout, sampler.plan.target.drawn_discrete)
        self._first_values = self.chain.state.values
        self._ahead: Iterator[Sites] = iter(())
        self._streak = 0  # draws since the caller last moved the chain
        is_small = self.layout.size <= _LONGEST_QUICK_LIST * len(self.layout.shapes)
        self._contents: Callable[[Tensor], object] = Tensor.tolist if is_small else _as_bytes
        self._remember(self.start)

    def after(self, params: Params) -> Sites:
        """The draw that follows ``params``."""
        if not self._is_last(params):
            self._move_to(self._values_of(params))
        while (draw := next(self._ahead, None)) is None:
            with one_blas_thread():
                self._ahead = (x for block in self._more() for x in as_dicts(self._dtypes, block))
        self.served += 1
        self._streak += 1
        self._remember(draw)
        return draw

    def potential_energy(self) -> Tensor:
        """Minus the log density at the draw that was served last."""
        plan = self.sampler.plan
        return -plan.density(plan.target.unconstrain(self._values_of(self._draw))).log_density

    def _more(self) -> Iterable[np.ndarray]:
        chain, steps = self.chain, self.chain.warmup.steps
        if chain.warmup.schedule:
            self._warm_up()
            due = self.chain.warmup.steps_done - steps - self.served  # none, soon after a restart
            return warmup_draws(self.sampler, self.chain, max(due, 0))
        if self.served < 0:  # the caller has moved the chain, and its warm-up has run ahead
            moved, values = sample(self.sampler, chain, 1, self._runner)
            self.chain = moved._replace(history=chain.history)
            return [values]
        # The driver does not say how many draws it wants, so blocks grow with what it has taken.
        taken = min(self._streak, self.served) if self._runner.compiled.native else 0
        count = min(1 + max(taken // 4, min(taken, _DOUBLED_UP_TO)), capacity(chain))
        self.chain, values = sample(self.sampler, chain, count, self._runner)
        self._dtypes.note(values)
        return [values]

    def _warm_up(self) -> None:
        """Run one window, or begin again if it meets an error that another back end avoids."""
        compiled = self._runner.compiled
        try:
            self.chain = warmup(self.chain.noting(values=()), self._runner)
            if not self.chain.warmup.schedule:
                # Now, since draws that Pyro has taken cannot be made again through torch.
                compiled.verify(last_positions(self.chain).numpy(force=True))
                self._dtypes.note(self.sampler.plan.completed(self.chain.warmup.last_values))
        except (NotCompilable, Restart) as error:
            if not compiled.backend.can_avoid(error):
                raise
            self.sampler = self.sampler.after(error)
            self.chain = init(self.sampler, self._initial_params, self.chain.warmup.steps)
            self._runner = Runner(self.sampler.plan.compiled)
            self._move_to(self._first_values)

    def _values_of(self, params: Params) -> Tensor:
        """The chain's values, with the sites that it shares with a draw set to ``params``."""
        given, values = self.layout.checked_pack(params, "params").detach(), self.chain.state.values
        spans, values = self.sampler.plan.target.constrained.spans, values.clone()
        for name in spans.keys() & self.layout.spans.keys():
            values[spans[name]] = given[self.layout.spans[name]]
        return values

    def _move_to(self, values: Tensor) -> None:
        """Put the chain at some values, after finishing any warm-up that has begun."""
        while self.chain.warmup.schedule and self.chain.warmup.draws_made:
            with one_blas_thread():
                self._warm_up()
        plan, history = self.sampler.plan, self.chain.history.truncated(max(self.served, 0))
        state = first_finite(plan.target, plan.density, [plan.target.unconstrain(values)])
        self.chain = self.chain._replace(state=state, history=history)
        self._ahead, self._streak, self._first_values = iter(()), 0, values

    def _remember(self, params: Sites) -> None:
        self._draw, self._last = params, list(map(self._contents, params.values()))

    def _is_last(self, params: Params) -> bool:
        """Compare with the last draw by value, as a write through NumPy leaves no other trace."""
        try:
            return [self._contents(params[name]) for name in self.layout.shapes] == self._last
        except (KeyError, TypeError):  # not a tensor for each site
            return False


def _as_bytes(tensor: Tensor) -> bytes:
    return Tensor.numpy(tensor, force=True).tobytes()
