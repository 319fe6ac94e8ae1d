"""What a kernel must do about Pyro's drivers, which tell it nothing of themselves.

They must not transform a model's draws, which are on its own scale already. And they join all
sites in one tensor of floats, so categorical draws need their dtype back.
"""

from __future__ import annotations

import sys
import traceback
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from pyro.infer.mcmc import api
from torch import Tensor

from ..target import listed

INTEGER_SITES = "integer sites"  #: a key of the diagnostics


def driver_of(kernel: Any) -> Any:
    """The driver of Pyro's that is among a kernel's callers, or None."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        driver = frame.f_locals.get("self") if frame.f_globals is vars(api) else None
        if isinstance(driver, api.AbstractMCMC) and getattr(driver, "kernel", None) is kernel:
            return driver
    return None


def transforms_of_driver(kernel: Any) -> Mapping[str, Any]:
    return getattr(driver_of(kernel), "transforms", None) or {}


def get_samples(
    driver: Any, num_samples: int | None = None, group_by_chain: bool = False
) -> dict[str, Tensor]:
    """Pyro's method, with integers where the model has them. Its summaries need the floats."""
    samples = api.MCMC.get_samples(driver, num_samples, group_by_chain)
    report: Mapping[str, Any] = driver._diagnostics[0] or {}
    return samples | {
        name: samples[name].long() for name in report.get(INTEGER_SITES, ()) if name in samples
    }


def restore_integers(driver: Any) -> None:
    """Give a driver that has Pyro's own ``get_samples`` the one above.

    A transform that casts would be plainer, but ``summary`` and ``diagnostics`` fail on integers.
    """
    if getattr(type(driver), "get_samples", None) is api.MCMC.get_samples:
        driver.get_samples = partial(get_samples, driver)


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
