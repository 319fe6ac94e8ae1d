"""Starting values from Pyro's init strategies."""

import functools
from collections.abc import Callable
from typing import Any

from pyro.infer.autoguide.initialization import InitMessenger, init_to_uniform
from torch import Tensor

from .base import START_RADIUS
from .constraints.bijections import Circle, wrap_angle
from .errors import ModelError
from .latent import Latent
from .layout import as_tensor
from .site import Site

InitStrategy = Callable[..., Any]


def uniform_radius(strategy: InitStrategy) -> float | None:
    """The radius if the strategy is ``init_to_uniform``, which needs no run of the model."""
    if strategy is init_to_uniform:
        return START_RADIUS
    if isinstance(strategy, functools.partial) and strategy.func is init_to_uniform:
        return strategy.keywords.get("radius", START_RADIUS)
    return None


def init_messenger(strategy: InitStrategy) -> InitMessenger:
    """Pyro's own messenger for a strategy, which reparameterisers ask for a site's value."""

    def suggest(msg: Any) -> Tensor | None:
        if uniform_radius(strategy) is not None:
            return None  # adopt_suggestion draws it
        try:
            value = strategy(msg)
        except NotImplementedError:  # no sampler, as for ImproperUniform, or no transform_to
            return None
        return value if value is None else as_tensor(value)

    return InitMessenger(suggest)


def adopt_suggestion(latent: Latent, site: Site, radius: float = START_RADIUS) -> Tensor:
    """Start a site at the strategy's value, or at random. Returns the unconstrained value.

    That is NaN if the user chose a value outside the support.
    """
    bijection = latent.bijection(site)
    if site.value is not None:
        chosen_by_user = getattr(site.value, "_pyro_custom_init", True)
        try:
            value = site.value.detach().to(latent.device, latent.dtype).expand(latent.shape)
        except RuntimeError:
            raise ModelError(
                f"init_strategy gives site {site.name!r} a value of shape "
                f"{tuple(site.value.shape)}. Give it shape {tuple(latent.shape)}."
            ) from None
        free, _ = latent.assign(site, wrap_angle(value) if isinstance(bijection, Circle) else value)
        if chosen_by_user or free.isfinite().all():
            return free
    if latent.lattice:
        free = bijection.inverse(site.fn.sample().to(latent.dtype))
    else:
        free = latent.draw_free(radius)
    site.value = bijection.forward(free)[0].to(latent.value_dtype)
    return free
