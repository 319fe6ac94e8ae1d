"""One kernel's run in a comparison, and what it cost."""

from __future__ import annotations

import math
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from pyro.infer.mcmc.mcmc_kernel import MCMCKernel
from torch import Tensor

from ..diagnostics.warning import SamplingWarning
from ..driver.mcmc import MCMC
from ..export.replay import Replay, preserved_random_state
from ..kernels import Kernel
from ..target.program import Program
from .supports import support_faults

_INTERRUPTED = "Interrupted."


class Entry(NamedTuple):
    mcmc: Any  #: None if it failed
    notes: list[str]
    draws: Mapping[str, Tensor] = {}  #: by chain, as exported
    seconds: float = math.nan
    evaluations: float = math.nan  #: of the density, after warm-up
    is_wrong: bool = False  #: known to be, whatever its diagnostics say


def enter(
    kernel: Any,
    model: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    sizes: tuple[int, int, int],
    on_step: Callable[[], Any],
) -> Entry:
    """``sizes`` are the numbers of draws, warm-up steps and chains."""
    counter = _Counter(on_step)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", SamplingWarning)
            kernel = kernel if isinstance(kernel, MCMCKernel) else kernel(model)
            mcmc = _on_one_core(kernel, *sizes, counter)
            start = time.perf_counter()
            mcmc.run(*args, **kwargs)
            seconds = time.perf_counter() - start
    except KeyboardInterrupt:  # the runs that have finished are worth keeping
        return Entry(None, [_INTERRUPTED])
    except Exception as error:  # Pyro refuses a model with errors of many types
        reason = " ".join(str(error).split("Trace Shapes")[0].split())
        return Entry(None, [f"{type(error).__name__}: {reason}"])
    draws = mcmc.get_samples(group_by_chain=True)
    if next(iter(draws.values())).shape[1] < sizes[0]:  # our driver keeps what it has on Ctrl-C
        return Entry(None, [_INTERRUPTED])
    faults = []
    if getattr(kernel, "model", None) is not None:
        with preserved_random_state(next(iter(draws.values())).device):
            replay = Replay(Program(kernel.model, args, kwargs), draws)
            faults = [] if isinstance(kernel, Kernel) else support_faults(replay)
        draws = replay.exported_draws()
    evaluations = counter.total
    if isinstance(kernel, Kernel):
        evaluations = sum(report["sample stats"]["n_steps"].sum() for report in mcmc._diagnostics)
    notes = [*faults, *dict.fromkeys(str(warning.message) for warning in caught)]
    return Entry(mcmc, notes, draws, seconds, float(evaluations) or math.nan, bool(faults))


def _on_one_core(kernel: Any, draws: int, warmup: int, chains: int, hook: _Counter) -> MCMC:
    if isinstance(kernel, Kernel):
        return MCMC(kernel, draws, warmup, num_chains=chains, disable_progbar=True, num_threads=1)
    # Told of several chains, Pyro would use processes if there are cores for them.
    mcmc = MCMC(kernel, draws, warmup, hook_fn=hook, disable_progbar=True)
    mcmc.num_chains = mcmc.sampler.num_chains = chains
    mcmc._diagnostics = [{}] * chains
    return mcmc


class _Counter:
    """A hook that counts how often one of Pyro's kernels calls its potential after warm-up."""

    def __init__(self, on_step: Callable[[], Any]) -> None:
        self.total = self._in_step = 0
        self._on_step = on_step

    def __call__(self, kernel: Any, params: Any, stage: str, step: int) -> None:
        if getattr(kernel, "potential_fn", None) not in (None, self._counted):
            self._potential, kernel.potential_fn = kernel.potential_fn, self._counted
        self.total += self._in_step if stage.startswith("Sample") else 0
        self._in_step = 0
        self._on_step()

    def _counted(self, params: Any) -> Any:
        self._in_step += 1
        return self._potential(params)
