"""Stops Pyro's drivers from transforming a model's draws, which are on its own scale already."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from pyro.infer.mcmc import api
from torch import Tensor

from ..target import listed


def transforms_of_driver(kernel: Any) -> Mapping[str, Any]:
    """A driver does not tell its kernel of them, but it is among the kernel's callers."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        driver = frame.f_locals.get("self") if frame.f_globals is vars(api) else None
        if isinstance(driver, api.AbstractMCMC) and getattr(driver, "kernel", None) is kernel:
            return driver.transforms or {}
    return {}


def refuse_transforms(transforms: Mapping[str, Any], sites: Mapping[str, Tensor]) -> None:
    if changed := [n for n in sites if n in transforms and _changes(transforms[n], sites[n])]:
        raise ValueError(
            f"MCMC was given transforms for {listed(changed)}, and would apply them to draws that "
            "are on the model's own scale already. Leave them out: only a potential_fn needs them."
        )


def _changes(transform: Any, value: Tensor) -> bool:
    with suppress(RuntimeError, ValueError):
        return not all(torch.equal(transform.inv(x), x) for x in (value, value + 1))
    return True
