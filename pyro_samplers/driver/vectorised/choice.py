"""Whether a run's chains go as a batch. The clock has no say, so that a seed repeats a run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...chains.chain import Chain
from ...compiler import call_each, repeat
from ...compiler.nests import flatten
from ...kernels import Kernel, Plan
from ...kernels.plan import Params
from ...target import PYRO_LOCK, Target
from ...transitions import State, Stats, adapt
from ...transitions.state import advance
from .batcher import first_line

_LEAST_CHAINS = 16  # on a CPU. Fewer do not repay vmap, and the wait for the slowest chain.
_LEAST_WEIGHTS, _LEAST_PRODUCTS = 2**17, 2**25  # of one chain's network, and of all chains'
_TRIAL_CHAINS, _TRIAL_STEPS = 16, 2


def planned(
    kernel: Kernel, args: Sequence[Any], kwargs: Params, starts: Sequence[Any], asked: bool | None
) -> Plan:
    """``asked`` is None to leave it to the numbers of chains and of a network's weights."""
    chains = len(starts)

    def pays_on_torch(target: Target) -> bool:
        return chains >= (_LEAST_CHAINS if target.device.type == "cpu" else 2)

    def beats_native(target: Target, position: Tensor) -> bool:
        if asked is not None or not pays_on_torch(target):
            return bool(asked)
        with _WeightCounter() as counter, torch.no_grad():
            target.evaluate(position)
        return counter.weights >= max(_LEAST_WEIGHTS, _LEAST_PRODUCTS / chains)

    plan = Plan(kernel, args, kwargs, starts[0], beats_native)
    if plan.problem.native or not (pays_on_torch(plan.target) if asked is None else asked):
        return plan
    if not (fault := _fault(plan)):
        plan.note_batching(True, "they suit vmap")
        return plan
    if plan.is_torch_for_batch:
        plan.choose_backend()
    plan.note_batching(False, fault)
    return plan


class _WeightCounter(TorchFunctionMode):
    """Counts those of linear layers with one row of input, which a batch reads just once."""

    weights = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.linear and len(args) > 1:
            self.weights += args[1].numel() * (args[0].numel() == args[1].shape[-1])
        return func(*args, **kwargs or {})


def _fault(plan: Plan) -> str:
    """Try a small batch. Returns what is wrong with it, if anything."""
    transition, device = adapt(plan.transition, "evened"), plan.target.device
    with PYRO_LOCK, torch.random.fork_rng(devices=[]):
        state = plan.density(plan.example)

    def trial() -> Any:
        calls = [(_TRIAL_STEPS, advance, (transition, state, Stats()))] * _TRIAL_CHAINS
        return Chain(plan.problem, transition, state, 0).call(call_each, repeat, calls, device)

    try:
        first, second = tuple(trial()), tuple(trial())
        batched: State = call_each(plan.density, [(plan.example,)] * 2, device)[0]
    except Exception as error:
        return f"vmap cannot run the model or proposal: {first_line(error)}"
    tolerance = 100 * plan.problem.precision**0.5
    if not _agree(first, second, 100 * plan.problem.precision):
        return "the model or proposal draws from outside torch, which would give all the same noise"
    if not _agree(state.log_density, batched.log_density, tolerance):
        return "the model gives another density under vmap"
    return ""


def _agree(one: Any, other: Any, tolerance: float) -> bool:
    pairs = zip(flatten(one)[0], flatten(other)[0], strict=True)
    return all(torch.allclose(a, b, tolerance, tolerance, equal_nan=True) for a, b in pairs)
