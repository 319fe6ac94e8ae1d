"""What Pyro's own kernels do not notice: a missing gradient, or a support that moves."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..export.replay import Replay, any_value, preserved_random_state
from ..kernels import MetropolisHastings
from ..kernels.sampler import build_sampler
from ..target import ModelError, declared_support, listed
from ..target.constraints.supports import bounds, elementary
from ..target.program import Program
from ..target.site import Site, pad_right

_DRAWS_TRIED = 50


def require_gradient(program: Program) -> None:
    """Refuse a model whose gradient is partly missing, on which Pyro's NUTS would crawl."""
    # Only a suspicion is worth compiling for, to rule out float32's rounding.
    for backend in "torch", "auto":
        kernel = MetropolisHastings(program.model, backend=backend)
        try:
            with preserved_random_state(torch.device("cpu")):
                compiled = build_sampler(kernel, program.args, program.kwargs).plan.compiled
                sites = compiled.sites_lacking_gradient()
        except ModelError:  # Pyro's kernel may take the model all the same
            return
        if not sites:
            return
    raise ModelError(
        f"Not run, since the gradient is missing or wrong for {listed(sites)}. It would not "
        "notice, and would crawl. To run it anyway, name it as reference=."
    )


@torch.no_grad()
def support_faults(replay: Replay) -> list[str]:
    """Find where Pyro is wrong: it fixes a latent's bounds, and never tests an observation's."""
    draws = {name: value.flatten(0, 1) for name, value in replay.draws.items()}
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
        elif not summed_out and _is_outside(site, *limits):
            violated[site.name] = True

    count = replay.leading.numel()
    for row in range(0, count, count // _DRAWS_TRIED + 1):
        replay.program.run(partial(on_site, row))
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


def _is_outside(site: Site, lower: Any, upper: Any) -> bool:
    value = torch.as_tensor(site.value)
    outside = (lower is not None and value < lower) | (upper is not None and value > upper)
    kept = True if site.mask is None else pad_right(site.mask, len(site.core.event_shape))
    return bool(torch.as_tensor(outside & kept).any())
