"""A driver with the interface of Pyro's, which runs whole chains natively on threads."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor
from contextlib import closing, nullcontext
from dataclasses import replace
from typing import Any

import pyro.infer
import torch
from pyro.infer.mcmc.mcmc_kernel import MCMCKernel

from .. import options
from ..chains.runner import one_blas_thread
from ..compiler import CompilerFault
from ..diagnostics.summary import diagnostics_of, summary_lines
from ..diagnostics.warning import warn
from ..kernels import Kernel
from ..kernels.base import sorted_names
from ..kernels.checks import WrongSum
from ..kernels.drivers import get_samples
from ..kernels.report import history_report
from .arguments import (
    checked_executor,
    checked_threads,
    checked_vectorize,
    only_ours,
    starts_per_chain,
)
from .chains import Chains, RunConfig
from .checkpoint import Checkpoint, results
from .chunks import on_threads
from .goal import Goal
from .progress import Hook, compiling_bar, with_bar
from .remote import send_chains
from .vectorised.sampling import as_a_batch


class MCMC(pyro.infer.MCMC):
    """``pyro.infer.MCMC`` without its cost for each draw. Other kernels take Pyro's own path.

    A seed gives the same draws on any number of threads, however the run is split, and, unless
    they move as a batch, on an executor. ``hook_fn`` is called on the caller's thread, after the
    draw that it sees. After Ctrl-C or any error, the draws that every chain has made are kept, and
    ``extend`` goes on from them.

    >>> import pyro, pyro.distributions as dist
    >>> from pyro_samplers import MCMC, Langevin
    >>> def model():
    ...     pyro.sample("rate", dist.Gamma(3.0, 2.0))
    >>> mcmc = MCMC(Langevin(model), num_samples=500, num_chains=4, disable_progbar=True)
    >>> mcmc.run()
    >>> mcmc.extend(250)
    >>> mcmc.get_samples(group_by_chain=True)["rate"].shape
    torch.Size([4, 750])

    Args:
        num_threads: How many threads native code uses, by default one for each core. Those that
            the chains leave over share their large matrix products.
        vectorize: Whether to move all chains as one batch on the torch back end, if ``torch.vmap``
            can run the model. "auto" does so for many chains, unless native code is faster.
        executor: A ``concurrent.futures.Executor`` to send whole chains to. Only then are the
            kernel, the model and its arguments pickled.
        target_ess: Go on past ``num_samples`` until every element of every saved site has this
            bulk ESS, over all chains.
        max_samples: The most draws in a chain for ``target_ess``. The default is 20 times
            ``num_samples``. A run that stops there warns.
        checkpoint: A file that ``run`` continues from if it exists, and that is kept up to date.
        checkpoint_every: The least time between two writes while sampling, in seconds.

    Attributes:
        num_samples: After a run, the number of draws that each chain holds.
        num_chains: After a run that was cut short, it leaves out chains that have no draws yet.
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
        vectorize: bool | str = "auto",
        executor: Executor | None = None,
        target_ess: float | None = None,
        max_samples: int | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        checkpoint_every: float = 60.0,
    ) -> None:
        if isinstance(kernel, type) or not hasattr(kernel, "sample"):
            raise ValueError(f"kernel must be an instance such as Langevin(model), not {kernel!r}.")
        if hook_fn is not None and not callable(hook_fn):
            raise ValueError(f"hook_fn must be callable, not {hook_fn!r}.")
        rest = hook_fn, mp_context, disable_progbar, disable_validation, transforms
        self._chains: Chains | None = None
        if not isinstance(kernel, Kernel):
            if any(x is not None for x in (executor, target_ess, max_samples, checkpoint)):
                raise only_ours("executor, target_ess, max_samples and checkpoint need", kernel)
            if vectorize is True:
                raise only_ours("vectorize needs", kernel)
            super().__init__(
                kernel, num_samples, warmup_steps, initial_params, num_chains, *rest, save_params
            )
            return
        # Told of several chains, Pyro would set up its processes.
        super().__init__(
            kernel, options.count("num_samples", num_samples), warmup_steps, None, 1, *rest
        )
        self.warmup_steps: int = options.count("warmup_steps", self.warmup_steps, least=0)
        self.num_chains = self._all_chains = options.count("num_chains", num_chains)
        self.num_threads = checked_threads(num_threads)
        self._starts = starts_per_chain(initial_params, self.num_chains)
        self._save_params = sorted_names(save_params)
        self.executor = checked_executor(executor)
        self._vectorize = checked_vectorize(vectorize, kernel, executor)
        self._goal = Goal.checked(self.num_samples, target_ess, max_samples)
        interval = options.positive("checkpoint_every", checkpoint_every)
        self._checkpoint = None if checkpoint is None else Checkpoint(checkpoint, interval)
        self._any_warmup = warmup_steps is None

    def run(self, *args: Any, **kwargs: Any) -> None:
        """Warm up and draw. The arguments are the model's."""
        if not isinstance(self.kernel, Kernel):
            return super().run(*args, **kwargs)
        starts = self._starts or [self.kernel.given_params] * self._all_chains
        settings = starts, self.warmup_steps, self._save_params, torch.get_rng_state()
        config = RunConfig(self.kernel, args, kwargs, *settings, vectorize=self._vectorize)
        if self.kernel.model is None:  # a model's draws are on its own scale already
            transforms = self.kernel.transforms if self.transforms is None else self.transforms
            config = replace(config, transforms=transforms)
        file = self._checkpoint
        with nullcontext() if self.sampler.disable_progbar else compiling_bar():
            chains = file.open(config, self._any_warmup) if file else Chains(config)
        self._reach(chains, self._goal)

    def extend(self, num_samples: int) -> None:
        """Add draws to each chain with no new warm-up, as if the run had been that much longer."""
        chains = self._finished("extend")
        self._reach(chains, Goal(self.num_samples + options.count("num_samples", num_samples)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a checkpoint now. ``MCMC(..., checkpoint=path)`` continues from it."""
        Checkpoint(path).write(self._finished("save"))

    @staticmethod
    def load(path: str | os.PathLike[str]) -> MCMC:
        """The draws and diagnostics of a checkpoint, without its model. It cannot draw more."""
        return _Loaded(path)

    def get_samples(
        self, num_samples: int | None = None, group_by_chain: bool = False
    ) -> dict[str, torch.Tensor]:
        """The draws, as Pyro gives them. Those of a ``Categorical`` are integers."""
        return get_samples(self, num_samples, group_by_chain)

    def diagnostics(self) -> dict[str, Any]:
        """Each site's bulk ESS and rank-normalised R-hat, and the kernel's figures by chain."""
        return diagnostics_of(self._samples, self._diagnostics)

    def summary(self, prob: float = 0.9) -> None:
        """Print Pyro's table, with the ESS and R-hat of ``diagnostics``."""
        print("\n".join(summary_lines(self._samples, self._diagnostics, prob)))

    def __getstate__(self) -> dict[str, Any]:
        """The draws go along, and the live chains stay behind."""
        return {**self.__dict__, "_chains": None, "executor": None}

    def _finished(self, method: str) -> Chains:
        if not isinstance(self.kernel, Kernel):
            raise only_ours(f"{method} needs", self.kernel)
        if self._chains is None:
            raise RuntimeError(f"Call run before {method}. A copy of an MCMC has no live chains.")
        return self._chains

    def _reach(self, chains: Chains, goal: Goal) -> None:
        """Draw until the goal is met. However that ends, the draws so far are published."""
        count = goal.draws
        shortfall: list[str] = []
        try:
            self._draw(chains, count)
            while goal.ess:
                drawn = count
                count, shortfall = goal.after(chains.samples(drawn), drawn)
                if count == drawn:
                    break
                self._draw(chains, count)
            chains.verify()
        except BaseException as error:
            if again := chains.restarted(error):
                return self._reach(again, goal)
            try:
                chains.verify()
            except (CompilerFault, WrongSum) as fault:  # so no draw may be kept
                chains = chains.restarted(fault) or chains
            except BaseException:  # the rest wait for extend, which checks them
                self._publish(chains, min(count, *chains.verified))
                raise
            self._publish(chains, count)
            is_expected = isinstance(error, KeyboardInterrupt) and all(chains.counts)
            if self._checkpoint:
                self._checkpoint.finish(chains, may_raise=is_expected)
            if not is_expected:
                raise
            return warn([f"Interrupted: each chain keeps {self.num_samples} of {count} draws."])
        self._publish(chains, count)
        try:
            if self._checkpoint:
                self._checkpoint.finish(chains)
        finally:
            warn(shortfall + chains.warnings(count))

    def _draw(self, chains: Chains, draws: int) -> None:
        hook = self.sampler.hook and Hook(self.sampler.hook, chains, not self.executor)
        try:
            self._advance(chains, draws, hook)
        except Exception:
            if hook and hook.failed_at:  # chains take turns, so others may be far behind
                self._advance(chains, hook.failed_at, None)
            raise

    def _advance(self, chains: Chains, draws: int, hook: Hook | None) -> None:
        chains.reserve(draws)
        if self.executor:
            chunks = send_chains(chains, draws, self.executor)
        elif chains.is_vectorised:
            chunks = as_a_batch(chains, draws)
        else:
            states = dict(enumerate(chains.states))
            chunks = on_threads(chains.sampler, states, chains.initial[0], draws, self.num_threads)
        is_quiet = self.sampler.disable_progbar
        with one_blas_thread(max(self.num_threads // len(chains.states), 1)), closing(chunks):
            for chunk in filter(None, chunks) if is_quiet else with_bar(chunks, chains, draws):
                chains.accept(chunk)
                if self._checkpoint:
                    self._checkpoint.update(chains)
                if hook:
                    hook.show(chunk)

    def _publish(self, chains: Chains, most: int) -> None:
        """Show the chains that have drawn, each as long as the shortest and at ``most``."""
        if chains is not self._chains:  # first, so that a failure here mixes no two runs
            self._chains, self._samples, self.num_samples = chains, {}, 0
            self._diagnostics = [{}]
            self._args, self._kwargs = chains.config.args, chains.config.kwargs
        count, shown = min(most, chains.shortest), chains.shown
        samples = chains.samples(count)
        self._diagnostics = [
            history_report(chains.states[n].history, count, chains.tuning_report(n)) for n in shown
        ]
        self._samples, self.num_samples, self.num_chains = samples, count, len(shown)
        self.kernel.note_tuning(chains.sampler, chains.states[shown[-1]])


class _Loaded(MCMC):
    """A run that was read from a file."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path, self.kernel = Checkpoint(path).path, None
        self.sampler_name, self.warmup_steps, self._samples, self._diagnostics = results(self._path)
        self.num_chains, self.num_samples = next(iter(self._samples.values())).shape[:2]

    def run(self, *args: Any, **kwargs: Any) -> None:
        self._finished("run")

    def _finished(self, method: str) -> Chains:
        raise RuntimeError(
            f"{method} needs the model and its data, which a loaded run lacks. Call "
            f"MCMC(kernel, num_samples, checkpoint={str(self._path)!r}, ...).run(...) to go on."
        )
