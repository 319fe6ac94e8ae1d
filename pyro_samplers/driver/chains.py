"""The chains of one run and their draws, kept so that the run can go on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..chains.backend import Backend, Restart
from ..chains.runner import one_blas_thread
from ..compiler import NotCompilable, precisely
from ..compiler.collector import collector_paused
from ..kernels import Kernel, Plan
from ..kernels.base import check_saved
from ..kernels.chain import init
from ..kernels.checks import WrongSum, verify, warnings_of
from ..kernels.report import tuning_report
from ..kernels.sampler import read_model
from ..target import PYRO_LOCK, Layout, SumsOut
from ..target.dtypes import DrawDtypes, narrowed
from .chunks import Chunk
from .vectorised.choice import sampler_for_chains


@dataclass(frozen=True)
class RunConfig:
    """All that determines a run's chains, so that another process can make the same ones."""

    kernel: Kernel
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    starts: Sequence[Any]  #: for each chain, its initial params or None
    warmup_steps: int
    saved: Sequence[str] | None
    random_state: Tensor  #: of torch's generator, from which seeds and starts are drawn
    fallback: str = ""  #: why native code was given up, if it was
    vectorize: bool | None = False  #: None to decide by the model and the number of chains
    remedies: tuple[str, ...] = ()  #: those that an earlier attempt found the model to need
    transforms: Mapping[str, Any] = field(default_factory=dict)  #: of a potential_fn's draws
    may_sum_out: SumsOut = SumsOut.TIED  #: less for a stored run, or after a failed check


class Chains:
    """The latest state of each chain of a run, and its draws up to that state."""

    @one_blas_thread(1)
    @collector_paused()
    def __init__(self, config: RunConfig) -> None:
        """Torch's generator must be in the configuration's state."""
        self.config, kernel, starts = config, config.kernel, config.starts
        args = [arg.detach() if torch.is_tensor(arg) else arg for arg in config.args]
        posterior = read_model(kernel, args, config.kwargs, starts[0], config.may_sum_out)
        whole = posterior.target.drawn
        check_saved(config.saved, whole)
        #: Of the sites whose draws are kept.
        self.layout = whole
        if config.saved is not None:
            shapes = {name: whole.shapes[name] for name in config.saved}
            self.layout = Layout(shapes, whole.dtypes, whole.device)
        backend = Backend.first(kernel.requested_backend, posterior.target)
        if config.fallback and backend.is_native:
            backend = backend.after(NotCompilable(config.fallback))
        backend = backend._replace(remedies=config.remedies)
        self.sampler, batching = sampler_for_chains(
            kernel, posterior, backend, len(starts), config.vectorize
        )
        self.is_vectorised = False
        if batching is not None:
            self.note_batching(batching)
        #: The chains before their warm-up.
        self.initial = [init(self.sampler, start, config.warmup_steps) for start in starts]
        self.states = list(self.initial)
        #: The flat values, unrounded, by chain and draw and with room to spare.
        self.kept = np.empty((len(starts), 0, self.layout.size))
        self.verified = self.counts  #: those at the last check of native code
        self.warmup_steps_done = [0] * len(starts)

    @staticmethod
    def replayed(config: RunConfig) -> Chains:
        """The chains of a configuration, whatever the state of torch's generator."""
        with PYRO_LOCK, torch.random.fork_rng(devices=[]):
            torch.set_rng_state(config.random_state)
            return Chains(config)

    def restarted(self, error: BaseException) -> Chains | None:
        """The same run from its start, if there is a way to make it without that error."""
        config = self.config
        if isinstance(error, WrongSum):
            return Chains.replayed(replace(config, may_sum_out=SumsOut.MARKED))
        if not self.plan.compiled.backend.can_avoid(error):
            return None
        if isinstance(error, Restart):
            return Chains.replayed(replace(config, remedies=config.remedies + error.args))
        return Chains.replayed(replace(config, fallback=str(error) or "it failed"))

    @property
    def plan(self) -> Plan:
        return self.sampler.plan

    @property
    def counts(self) -> list[int]:
        """The number of draws that each chain has made."""
        return [state.history.length for state in self.states]

    @property
    def shown(self) -> list[int]:
        """The chains that have drawn, or all if none has."""
        drawn = [number for number, count in enumerate(self.counts) if count]
        return drawn or list(range(len(self.states)))

    @property
    def shortest(self) -> int:
        return min(filter(None, self.counts), default=0)

    def note_batching(self, fault: str) -> None:
        """Move the chains as a batch, or one by one if there is a reason."""
        self.is_vectorised = not fault
        way = f"one by one, as {fault}" if fault else "as one batch, as they suit vmap"
        reason = self.plan.compiled.explanation
        self.config.kernel.backend_reason = f"{reason}; chains move {way}"

    def reserve(self, total: int) -> None:
        """Make room for ``total`` draws in each chain."""
        if total > self.kept.shape[1]:
            kept, used = np.empty((len(self.states), total, self.layout.size)), max(self.counts)
            kept[:, :used] = self.kept[:, :used]
            self.kept = kept

    def accept(self, chunk: Chunk) -> None:
        end = chunk.chain.history.length
        rows = self.kept[chunk.number, end - len(chunk.values) : end]
        for name, span in self.layout.spans.items():
            rows[:, span] = chunk.values[:, chunk.layout.spans[name]]
        self.warmup_steps_done[chunk.number] = chunk.chain.warmup.steps_done
        # Last, so that Ctrl-C takes all of a chunk or none.
        self.states[chunk.number] = chunk.chain.noting(values=())

    @one_blas_thread(1)
    def verify(self) -> None:
        """Hold native code to torch at the draws so far, or raise ``CompilerFault``."""
        if self.verified != self.counts:
            verify(self.plan.compiled, self.states)
            self.verified = self.counts

    @one_blas_thread(1)
    def warnings(self, count: int) -> list[str]:
        """What to warn of, given the first ``count`` draws of each chain."""
        found = warnings_of(self.sampler, self.states, count)
        if self.config.vectorize and not self.is_vectorised:
            return [f"vectorize=True was given up: {self.config.kernel.backend_reason}.", *found]
        return found

    def tuning_report(self, number: int) -> dict[str, Any]:
        """What set-up and warm-up chose for a chain. One still in warm-up shows its start."""
        chain = self.states[number]
        if chain.warmup.schedule:
            chain = chain._replace(transition=self.sampler.transition, thinning=1)
        return tuning_report(self.sampler, chain, self.is_vectorised)

    def dtypes(self, count: int) -> DrawDtypes:
        """The dtypes that the first ``count`` draws call for."""
        dtypes = DrawDtypes(self.layout, self.plan.target.drawn_discrete)
        dtypes.note(self._values(count))
        return dtypes

    def samples(self, count: int) -> dict[str, Tensor]:
        """The first ``count`` draws of the chains that are shown."""
        sites = self.dtypes(count).split(self._values(count))
        sites = {name: draws.to(self.layout.device) for name, draws in sites.items()}
        return sites | self.transformed(self._values(count))

    def transformed(self, values: np.ndarray) -> dict[str, Tensor]:
        """The sites of a ``potential_fn`` that have transforms, mapped back through them."""
        layout, transforms, sites = self.layout, self.config.transforms, {}
        for name in layout.shapes.keys() & transforms.keys():
            draws = torch.tensor(values[..., layout.spans[name]], device=layout.device)
            draws = draws.reshape(*values.shape[:-1], *layout.shapes[name])
            inverse = partial(_inverse, transforms[name], layout.dtypes[name])
            sites[name] = precisely(inverse, draws)[1]
        return narrowed(sites, layout.dtypes, values.ndim - 1)

    def _values(self, count: int) -> np.ndarray:
        return self.kept[slice(None) if all(self.counts) else self.shown, :count]


def _inverse(transform: Any, dtype: torch.dtype, draws: Tensor) -> Tensor:
    return transform.inv(draws.to(dtype)).double()
