"""Whether a run's chains go as a batch. The clock has no say, so that a seed repeats a run."""

from __future__ import annotations

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ...chains.backend import Backend
from ...chains.runner import Runner
from ...compiler import call_each, repeat
from ...compiler.pytrees import flatten
from ...kernels import Kernel
from ...kernels.plan import Posterior
from ...kernels.sampler import Sampler, on_backend
from ...target import PYRO_LOCK
from ...transitions import GeneralisedHMC, RandomScan, State, Stats, scalar
from ...transitions.nuts import NoUTurn
from ...transitions.state import advance, map_parts

_LEAST_CHAINS = 16  # on a CPU. Fewer do not repay vmap, and the wait for the slowest chain.
_LEAST_WEIGHTS, _LEAST_PRODUCTS = 2**17, 2**25  # of one chain's network, and of all chains'
_TRIAL_CHAINS, _TRIAL_STEPS = 16, 2


def sampler_for_chains(
    kernel: Kernel, posterior: Posterior, backend: Backend, chains: int, asked: bool | None
) -> tuple[Sampler, str | None]:
    """The sampler of a run, and why its chains cannot go as a batch.

    That is empty if they can, and None if no batch is wanted. ``asked`` is None to leave that to
    the numbers of chains and of a network's weights.
    """
    is_on_cpu = posterior.target.device.type == "cpu"
    is_wanted = chains >= (_LEAST_CHAINS if is_on_cpu else 2) if asked is None else asked
    first = backend = backend._replace(may_call_back=backend.may_call_back and not is_wanted)
    if is_wanted and backend.is_native and not backend.is_required:
        if asked or _weights(posterior) >= max(_LEAST_WEIGHTS, _LEAST_PRODUCTS / chains):
            reason = "a batch of chains was preferred to native code"
            first = backend._replace(is_native=False, reason=reason)
    sampler = on_backend(kernel, posterior, first)
    if sampler.plan.compiled.native or not is_wanted:
        return sampler, None
    if (fault := _fault(sampler)) and first is not backend:
        sampler = on_backend(kernel, posterior, backend)
    return sampler, fault


def first_line(error: Exception) -> str:
    return str(error).partition("\n")[0].partition(". ")[0] or type(error).__name__


def _weights(posterior: Posterior) -> int:
    with _WeightCounter() as counter, torch.no_grad():
        posterior.target.evaluate(posterior.example)
    return counter.weights


class _WeightCounter(TorchFunctionMode):
    """Counts those of linear layers with one row of input, which a batch reads just once."""

    weights = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.linear and len(args) > 1:
            self.weights += args[1].numel() * (args[0].numel() == args[1].shape[-1])
        return func(*args, **kwargs or {})


def _fault(sampler: Sampler) -> str:
    """Try a small batch. Returns what is wrong with it, if anything."""
    plan, device = sampler.plan, sampler.plan.target.device
    transition = map_parts(sampler.transition, RandomScan, RandomScan.evened)
    # Untuned and far from the bulk, trajectories would be as long as they may be.
    transition = map_parts(transition, GeneralisedHMC, lambda x: x._replace(max_steps=scalar(2)))
    transition = map_parts(transition, NoUTurn, lambda x: x._replace(max_depth=2))
    with PYRO_LOCK, torch.random.fork_rng(devices=[]):
        state = plan.density(plan.example)

    def trial() -> Any:
        calls = [(_TRIAL_STEPS, advance, (transition, state, Stats()))] * _TRIAL_CHAINS
        return Runner(plan.compiled).call(call_each, repeat, calls, device)

    try:
        first, second = tuple(trial()), tuple(trial())
        batched: State = call_each(plan.density, [(plan.example,)] * 2, device)[0]
    except Exception as error:
        return f"vmap cannot run the model or proposal: {first_line(error)}"
    tolerance = 100 * plan.compiled.precision**0.5
    if not _agree(first, second, 100 * plan.compiled.precision):
        return "the model or proposal draws from outside torch, which would give all the same noise"
    if not _agree(state.log_density, batched.log_density, tolerance):
        return "the model gives another density under vmap"
    return ""


def _agree(one: Any, other: Any, tolerance: float) -> bool:
    pairs = zip(flatten(one)[0], flatten(other)[0], strict=True)
    return all(torch.allclose(a, b, tolerance, tolerance, equal_nan=True) for a, b in pairs)
