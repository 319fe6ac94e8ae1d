"""What stays the same about a latent site from one run of the model to the next."""

import functools
import math
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from pyro.distributions import ImproperUniform
from torch import Tensor
from torch.distributions import Distribution, Transform
from torch.distributions.constraints import Constraint

from ..compiler import continuous, ties_ignored
from ..options import listed
from .constraints.bijections import IDENTITY, Bijection, Checked
from .constraints.choose_bijection import bijection_for, may_be_open_ended
from .constraints.power_laws import follows_power_laws, with_power_laws
from .constraints.supports import declared_support, has_discrete_support, has_own_check
from .discrete.lattice import Lattice
from .errors import ModelError
from .program import Program, StopModel
from .site import Site

UNMARKED = "unmarked"
_KEEP_SITES_FIXED = (
    "Every run of the model must sample the same latent sites with the same shapes. Sample them "
    "all unconditionally, and choose between them with torch.where."
)


@dataclass(frozen=True)
class Latent:
    name: str
    shape: torch.Size
    free_shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    open_ended: bool  #: its bounds may be infinite
    is_improper: bool
    fills_gaps: bool  #: it comes from ``obs_mask``, so its masked entries have no effect
    lattice: Lattice | None = None  #: if it is discrete
    is_checked: bool = False  #: its support has a user's own ``check``
    power_law: type | None = None  #: its distribution's class, if that ``follows_power_laws``
    mark: str | None = None  #: its ``infer["enumerate"]``, if its values can be listed

    @classmethod
    def of(cls, site: Site, fills_gaps: bool) -> "Latent":
        """Describe a site, or refuse it."""
        support = declared_support(site.fn)
        kind = type(site.core).__name__
        if support is None:
            raise ModelError(
                f"The distribution of latent site {site.name!r} ({kind}) declares no support. "
                "Give its class a support attribute from torch.distributions.constraints."
            )
        open_ended = not support.is_discrete and may_be_open_ended(site.core)
        try:
            lattice = Lattice.of(site.core) if support.is_discrete else None
            onto = lattice.bijection(site.core) if lattice else bijection_for(site.core, open_ended)
            free_shape = onto.free_shape(site.shape)
        except NotImplementedError:
            raise ModelError(
                f"Latent site {site.name!r} ({kind}) has a support with no bijection from "
                "unconstrained space. Compute it from unconstrained latents (as poutine.reparam "
                "does with ProjectedNormalReparam), or register a bijection with biject_to."
            ) from None
        tensors = list(float_tensors([site.core, site.value])) or [torch.empty(())]
        is_power_law = not open_ended and follows_power_laws(
            site.core, site.shape, tensors[0].device
        )
        is_listed = lattice and lattice.size and free_shape == site.fn.batch_shape
        is_listed = is_listed and site.shape.numel() and not has_own_check(support)
        return cls(
            name=site.name,
            shape=site.shape,
            free_shape=free_shape,
            dtype=functools.reduce(torch.promote_types, (tensor.dtype for tensor in tensors)),
            device=tensors[0].device,
            open_ended=open_ended,
            is_improper=isinstance(site.core, ImproperUniform),
            fills_gaps=fills_gaps,
            lattice=lattice,
            is_checked=has_own_check(support),
            power_law=type(site.core) if is_power_law else None,
            mark=site.msg["infer"].get("enumerate", UNMARKED) if is_listed else None,
        )

    @property
    def value_dtype(self) -> torch.dtype:
        """The dtype that the model is given.

        Flat vectors and draws are floats even for a Categorical.
        """
        return self.lattice.dtype if self.lattice else self.dtype

    def bijection(self, site: Site) -> Bijection:
        fn = site.core
        if self.lattice:
            onto = self.lattice.bijection(fn)
        elif type(fn) is self.power_law:
            onto = with_power_laws(fn)
        else:
            onto = bijection_for(fn, self.open_ended)
        if self.is_checked:
            return Checked(onto, declared_support(fn), len(fn.batch_shape), self.value_dtype)
        return onto

    def constrain(self, site: Site, free: Tensor) -> Tensor | None:
        """Give the site the value of ``free``, and return the terms of the log Jacobian."""
        bijection = self.bijection(site)
        with self._ties():
            value, log_jacobian = bijection.forward(self.marked(free) if self.lattice else free)
        site.value = value if self.lattice else self.marked(value)
        return log_jacobian

    def marked(self, value: Tensor) -> Tensor:
        """A value of this site, with the compiler told whether it can tie in a comparison."""
        if not self.lattice:
            return continuous(value)
        with ties_ignored():  # a copy, as it may share its storage with continuous sites
            return value.clone()

    def _ties(self) -> AbstractContextManager[None]:
        return nullcontext() if self.lattice else ties_ignored()

    def draw_free(self, radius: float) -> Tensor:
        free = torch.empty(self.free_shape, dtype=self.dtype, device=self.device)
        return free.uniform_(-radius, radius)

    def assign(self, site: Site, value: Tensor) -> tuple[Tensor, Tensor | None]:
        """Give the site ``value``, or a harmless one if that is outside the support.

        Returns the unconstrained value, NaN if outside, and whether it was inside (None: always).
        """
        bijection, value = self.bijection(site), self.marked(value)
        if bijection is IDENTITY:
            site.value = value
            return value, None
        with self._ties():
            free = bijection.inverse(value)
            inside = bijection.reaches(value, free)
        harmless, _ = bijection.forward(free.new_zeros(self.free_shape))
        site.value = self.marked(torch.where(inside, value, harmless).to(self.value_dtype))
        return torch.where(inside, free, math.nan), inside


def observed_half(name: str, sites: Container[str]) -> str | None:
    """The observed site that ``obs_mask`` made along with this latent, if it made it."""
    half = name.removesuffix("_unobserved") + "_observed"
    return half if name.endswith("_unobserved") and half in sites else None


def value_dtype(site: Site, default: torch.dtype) -> torch.dtype:
    """The dtype that the model expects of a latent, which stored draws may have lost."""
    if has_discrete_support(site.fn):
        return site.fn.sample().dtype
    dtypes = [tensor.dtype for tensor in float_tensors([site.core])] or [default]
    return functools.reduce(torch.promote_types, dtypes)


def float_tensors(holders: Any, depth: int = 5) -> Iterator[Tensor]:
    """Find parameters, which tell the dtype and device even where sampling is impossible."""
    for holder in holders:
        if isinstance(holder, Tensor) and holder.is_floating_point():
            yield holder
        elif depth and isinstance(holder, list | tuple):
            yield from float_tensors(holder, depth - 1)
        elif depth and isinstance(holder, Distribution | Transform | Constraint):
            yield from float_tensors(vars(holder).values(), depth - 1)


def visit(
    program: Program,
    latents: Mapping[str, Latent],
    on_latent: Callable[[Latent, Site], None],
    on_other: Callable[[Site], None] | None = None,
    inner: Any = None,
) -> None:
    """Run the model, holding it to the known latents. ``on_latent`` must set each one's value.

    Without ``on_other`` the run ends at the last latent, which saves the likelihood.
    """
    pending = dict(latents)

    def on_site(site: Site) -> None:
        if not site.is_latent:
            if on_other is not None:
                on_other(site)
            return
        latent = pending.pop(site.name, None)
        if latent is None:
            if site.name in latents:
                raise repeated_site(site.name)
            raise ModelError(f"Site {site.name!r} appears in only some runs. {_KEEP_SITES_FIXED}")
        if site.shape != latent.shape:
            raise ModelError(
                f"Site {site.name!r} changed shape from {tuple(latent.shape)} to "
                f"{tuple(site.shape)}. {_KEEP_SITES_FIXED}"
            )
        on_latent(latent, site)
        if on_other is None and not pending:
            raise StopModel

    program.run(on_site, inner)
    if pending:
        raise ModelError(f"Site {listed(pending)} appears in only some runs. {_KEEP_SITES_FIXED}")


def repeated_site(name: str) -> ModelError:
    return ModelError(
        f"Site {name!r} is sampled more than once. Give each pyro.sample its own name, "
        "in a loop with the index in it."
    )
