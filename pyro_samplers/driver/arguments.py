"""Checks on the arguments of ``MCMC``."""

from __future__ import annotations

import os
from collections.abc import Mapping
from concurrent.futures import Executor
from typing import Any

import numpy as np
import torch
from pyro.infer.mcmc.mcmc_kernel import MCMCKernel

from .. import options
from ..kernels import Kernel
from ..target import listed


def only_ours(subject: str, kernel: MCMCKernel) -> ValueError:
    return ValueError(f"{subject} a kernel of pyro_samplers, not {type(kernel).__name__}.")


def checked_vectorize(given: Any, kernel: Kernel, executor: Executor | None) -> bool | None:
    """None stands for "auto"."""
    if not isinstance(given, bool | str) or given not in (True, False, "auto"):
        raise ValueError(f'vectorize must be True, False or "auto", not {given!r}.')
    if given is True and (executor or kernel.requested_backend == "native"):
        raise ValueError(
            "vectorize=True runs the chains here, on the torch back end. Leave it out, or else "
            'executor and backend="native".'
        )
    return False if executor else None if given == "auto" else bool(given)


def checked_executor(executor: Any) -> Executor | None:
    if executor is not None and not isinstance(executor, Executor):
        raise ValueError(
            f"executor must be a concurrent.futures.Executor, not {executor!r}. For Dask, "
            "pass client.get_executor()."
        )
    return executor


def checked_threads(given: Any) -> int:
    if given is not None:
        return options.count("num_threads", given)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def starts_per_chain(params: Mapping[str, Any] | None, chains: int) -> list[Any] | None:
    if params is None:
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
