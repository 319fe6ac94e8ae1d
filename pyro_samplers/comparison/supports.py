"""Finds the supports that Pyro's own kernels get wrong: those that depend on a latent."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..export.replay import any_value, preserved_random_state
from ..target import declared_support, listed
from ..target.program import Program
from ..target.site import Site
from ..target.supports import bounds, elementary

_DRAWS_TRIED = 50


@torch.no_grad()
def support_faults(program: Program, draws: Mapping[str, Tensor]) -> list[str]:
    """Pyro fixes a latent's bounds at their first values, and never tests an observation's."""
    first: dict[str, Any] = {}
    moving, violated, summed_out = {}, {}, []

    def on_site(row: int, site: Site) -> None:
        limits = bounds(elementary(declared_support(site.core)))
        if site.name in draws:
            site.value = draws[site.name][row]
            if not all(map(_equal, limits, first.setdefault(site.name, limits))):
                moving[site.name] = True
        elif site.is_latent:  # summed out
            site.value = any_value(site)
            summed_out.append(site.name)
        elif site.mask is None and not summed_out and _is_outside(site.value, *limits):
            violated[site.name] = True

    some = next(iter(draws.values()))
    with preserved_random_state(some.device):
        for row in range(0, len(some), len(some) // _DRAWS_TRIED + 1):
            program.run(partial(on_site, row))
    faults = []
    if moving:
        faults.append(
            f"Wrong for this model: the support of {listed(moving)} depends on a latent, and "
            "Pyro's kernels hold it fixed."
        )
    if violated:
        faults.append(
            f"Wrong for this model: at some draws {listed(violated)} is outside its support, "
            "which Pyro's kernels do not test."
        )
    return faults


def _equal(first: Any, second: Any) -> bool:
    return torch.equal(first, second) if isinstance(first, Tensor) else first == second


def _is_outside(value: Any, lower: Any, upper: Any) -> bool:
    value = torch.as_tensor(value)
    below = lower is not None and bool((value < lower).any())
    return below or (upper is not None and bool((value > upper).any()))
