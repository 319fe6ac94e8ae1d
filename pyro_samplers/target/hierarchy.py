"""Latents whose scale depends on other latents, and the coordinates in which it would not."""

from collections.abc import Callable, Collection

import torch
from pyro import distributions as dist
from torch import Tensor

from .autograd import trying_autograd
from .latent import Latent
from .model import ModelTarget
from .site import Site

#: On the unconstrained scale, each is its ``loc`` plus its ``scale`` times a fixed distribution.
_LOCATION_SCALE = (
    torch.distributions.Cauchy,
    torch.distributions.Gumbel,
    torch.distributions.Laplace,
    torch.distributions.LogNormal,
    torch.distributions.MultivariateNormal,
    torch.distributions.Normal,
    torch.distributions.StudentT,
    dist.Logistic,
    dist.SoftLaplace,
)


class Hierarchy:
    """Coordinates in which each ``scaled`` site x is replaced by z = (x - loc) / scale.

    Their scales depend on the ``walked`` sites. Both kinds are among ``sites``.
    """

    def __init__(self, target: ModelTarget, sites: Collection[str], example: Tensor) -> None:
        self._target = target
        self.scaled, self.walked = self._dependence(sites, example)

    def chart(self, position: Tensor) -> tuple[Tensor, Tensor]:
        """Also returns log |det ∂x/∂z|."""
        parts, volumes = self._parts(position), []

        def free_value(site: Site) -> Tensor:
            x = parts[site.name]
            if site.name in self.scaled:
                parts[site.name], log_scale = _whitened(site, x)
                volumes.append(log_scale.sum())
            return x

        self._visit(free_value)
        return self._target.unconstrained.pack(parts), self._target.add_up(volumes)

    def inverse(self, z: Tensor) -> Tensor:
        parts = self._parts(z)

        def free_value(site: Site) -> Tensor:
            if site.name in self.scaled:
                parts[site.name] = _coloured(site, parts[site.name])
            return parts[site.name]

        self._visit(free_value)
        return self._target.unconstrained.pack(parts)

    def _dependence(self, sites: Collection[str], example: Tensor) -> tuple[set[str], list[str]]:
        """As far as autograd sees it."""
        parts, scales = self._parts(example.detach().clone()), {}
        moving = [name for name in sites if name not in self._target.discrete]

        def free_value(site: Site) -> Tensor:
            if site.name in moving and isinstance(site.core, _LOCATION_SCALE):
                if _scale(site).requires_grad:
                    scales[site.name] = _scale(site).sum()
            return parts[site.name]

        with trying_autograd(), torch.enable_grad():
            leaves = [parts[name].requires_grad_() for name in moving]
            try:
                self._visit(free_value)
                if not scales:
                    return set(), []
                slopes = torch.autograd.grad([*scales.values()], leaves, allow_unused=True)
            except RuntimeError:  # such as NumPy on a latent
                return set(), []
        walked = [name for name, slope in zip(moving, slopes, strict=True) if slope is not None]
        return set(scales), walked

    def _parts(self, position: Tensor) -> dict[str, Tensor]:
        """In float64, so that the way there and back loses nothing to a float32 model."""
        layout = self._target.unconstrained
        return {n: position[span].reshape(layout.shapes[n]) for n, span in layout.spans.items()}

    def _visit(self, free_value: Callable[[Site], Tensor]) -> None:
        def on_latent(latent: Latent, site: Site) -> None:
            site.value, _ = latent.bijection(site).forward(free_value(site).to(latent.dtype))

        self._target.visit(on_latent)


def _scale(site: Site) -> Tensor:
    return site.core._unbroadcasted_scale_tril if site.core.event_shape else site.core.scale


def _whitened(site: Site, x: Tensor) -> tuple[Tensor, Tensor]:
    """z, and the logarithm of the scale for each element."""
    offset, scale = x - site.core.loc.double(), _scale(site).double()
    if not site.core.event_shape:
        return offset / scale, scale.log().expand(x.shape)
    # One factor for a whole plate takes one solve.
    rows = offset.reshape(-1, x.shape[-1]) if scale.dim() == 2 else offset[..., None, :]
    z = torch.linalg.solve_triangular(scale, rows.mT, upper=False).mT.reshape(x.shape)
    return z, scale.diagonal(dim1=-2, dim2=-1).log().expand(x.shape)


def _coloured(site: Site, z: Tensor) -> Tensor:
    scale = _scale(site).double()
    offset = (z[..., None, :] @ scale.mT)[..., 0, :] if site.core.event_shape else scale * z
    return site.core.loc.double() + offset
