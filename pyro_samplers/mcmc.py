"""A driver with the interface of Pyro's, which runs whole chains natively on threads."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pyro.infer
import torch
from pyro import poutine
from pyro.infer.mcmc.mcmc_kernel import MCMCKernel
from torch import Tensor
from tqdm.auto import tqdm

from . import options
from .compiler import NotCompilable
from .health import SamplingWarning, warn
from .kernels import Kernel, Plan
from .kernels.base import check_saved, sorted_names
from .kernels.coverage import coverage_concerns
from .kernels.feed import as_dicts, warmup_dicts
from .kernels.run import ChainRun, concerns, one_blas_thread
from .target import listed
from .turns import Turn, take_turns


class MCMC(pyro.infer.MCMC):
    """``pyro.infer.MCMC`` without its cost for each draw. Other kernels take Pyro's own path.

    Nothing is pickled, and a seed gives the same draws on any number of threads. ``hook_fn`` is
    called on the caller's thread, after the draw that it sees. Ctrl-C ends the run and keeps the
    draws that every chain has made.

    Args:
        num_threads: How many native chains run at once. The default is one for each core.
    """

    def __init__(
        self,
        kernel: MCMCKernel,
        num_samples: int,
        warmup_steps: int | None = None,
        initial_params: Mapping[str, Any] | None = None,
        num_chains: int = 1,
        hook_fn: Callable[..., Any] | None = None,
        mp_context: str | None = None,
        disable_progbar: bool = False,
        disable_validation: bool = True,
        transforms: Mapping[str, Any] | None = None,
        save_params: Iterable[str] | None = None,
        *,
        num_threads: int | None = None,
    ) -> None:
        if isinstance(kernel, type) or not hasattr(kernel, "sample"):
            raise ValueError(f"kernel must be an instance such as Langevin(model), not {kernel!r}.")
        if hook_fn is not None and not callable(hook_fn):
            raise ValueError(f"hook_fn must be callable, not {hook_fn!r}.")
        rest = hook_fn, mp_context, disable_progbar, disable_validation, transforms
        if not isinstance(kernel, Kernel):
            super().__init__(
                kernel, num_samples, warmup_steps, initial_params, num_chains, *rest, save_params
            )
            return
        # Told of several chains, Pyro would set up its processes.
        super().__init__(
            kernel, options.count("num_samples", num_samples), warmup_steps, None, 1, *rest
        )
        self.warmup_steps: int = options.count("warmup_steps", self.warmup_steps, least=0)
        self.num_chains = options.count("num_chains", num_chains)
        threads = _cores() if num_threads is None else num_threads
        self.num_threads = options.count("num_threads", threads)
        self._starts = _per_chain(initial_params, self.num_chains)
        self._save_params = sorted_names(save_params)

    @poutine.block
    def run(self, *args: Any, **kwargs: Any) -> None:
        if not isinstance(self.kernel, Kernel):
            return super().run(*args, **kwargs)
        starts = self._starts or [self.kernel.given_params] * self.num_chains
        detached = [arg.detach() if torch.is_tensor(arg) else arg for arg in args]
        plan = Plan(self.kernel, detached, kwargs, starts[0])
        check_saved(self._save_params, plan.target.constrained)
        try:
            runs, samples, count = self._sample(plan, starts)
        except NotCompilable as error:
            plan.fall_back(error)
            runs, samples, count = self._sample(plan, starts)
        if self.kernel.model is None:  # a model's draws are on its own scale already
            transforms = self.kernel.transforms if self.transforms is None else self.transforms
            for name in samples.keys() & transforms.keys():
                samples[name] = transforms[name].inv(samples[name])
        self._samples, self._args, self._kwargs = samples, args, kwargs
        self._diagnostics = [run.report(count) for run in runs]
        if count < self.num_samples:
            message = f"Interrupted: each chain keeps {count} of {self.num_samples} draws."
            warnings.warn(message, SamplingWarning, stacklevel=3)
        else:
            gaps = (coverage_concerns(run, count) for run in runs)
            warn(next(filter(None, gaps), []) + concerns(runs, count))

    def _sample(
        self, plan: Plan, starts: list[Any]
    ) -> tuple[list[ChainRun], dict[str, Tensor], int]:
        layout = plan.target.constrained
        runs = [ChainRun(plan, start, self.warmup_steps) for start in starts]
        names = list(layout.shapes) if self._save_params is None else self._save_params
        shape = self.num_chains, self.num_samples
        kept = {n: torch.empty(shape + layout.shapes[n], dtype=layout.dtypes[n]) for n in names}
        flat = {name: draws.numpy().reshape(*shape, -1) for name, draws in kept.items()}
        counts = [0] * self.num_chains
        turns = take_turns(runs, self.num_samples, self.num_threads)
        try:
            with one_blas_thread():
                for turn in self._shown(turns, runs):
                    end = counts[turn.chain] + len(turn.values)
                    for name, draws in flat.items():
                        draws[turn.chain, counts[turn.chain] : end] = turn.values[
                            :, layout.spans[name]
                        ]
                    first, counts[turn.chain] = counts[turn.chain], end
                    self._call_hook(runs[turn.chain], turn, first)
        except KeyboardInterrupt:
            if not min(counts):
                raise
        finally:
            turns.close()
        count = min(counts)
        return (
            runs,
            {n: x[:, :count].contiguous().to(layout.device) for n, x in kept.items()},
            count,
        )

    def _shown(self, turns: Iterator[Turn | None], runs: list[ChainRun]) -> Iterator[Turn]:
        if self.sampler.disable_progbar:
            yield from filter(None, turns)
            return
        steps = self.warmup_steps
        with tqdm(total=len(runs) * (steps + self.num_samples), desc="Warmup") as bar:
            for turn in turns:
                if turn:
                    yield turn
                drawn = [run.history.count for run in runs]
                warmed = [
                    steps if run.history.count else min(run.warmup.draws_made, steps)
                    for run in runs
                ]
                bar.set_description("Sample" if any(drawn) else "Warmup", refresh=False)
                bar.update(sum(drawn) + sum(warmed) - bar.n)

    def _call_hook(self, run: ChainRun, turn: Turn, first: int) -> None:
        hook = self.sampler.hook
        if hook is None:
            return
        suffix = f" [{turn.chain}]" if self.num_chains > 1 else ""
        if first == 0:
            for step, params in enumerate(warmup_dicts(run)):
                hook(self.kernel, params, "Warmup" + suffix, step)
        for step, params in enumerate(as_dicts(run.plan.target.constrained, turn.values), first):
            hook(self.kernel, params, "Sample" + suffix, step)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _per_chain(params: Mapping[str, Any] | None, chains: int) -> list[Any] | None:
    if params is None or (isinstance(params, Mapping) and not params):
        return None
    if chains == 1 or not isinstance(params, Mapping):
        return [params] * chains
    rows = {name: _rows(value) for name, value in params.items()}
    if misfits := [name for name in rows if len(rows[name]) != chains]:
        raise ValueError(
            f"initial_params needs a leading dimension of {chains} at {listed(misfits)}, "
            "with one start for each chain."
        )
    return [{name: rows[name][chain] for name in rows} for chain in range(chains)]


def _rows(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return list(value)
    array = value if torch.is_tensor(value) else np.asarray(value)  # pandas would go by labels
    return list(array) if array.ndim else []
