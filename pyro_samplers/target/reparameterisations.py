"""Coordinates in which a scale depends on no other latent, or an angle's circle has no cut."""

import math
from collections.abc import Callable, Collection

import torch
from torch import Tensor

from .constraints.bijections import Between, Bijection, Circle, wrap_angle
from .latent import Latent
from .model import ModelTarget
from .program import trying_autograd
from .site import Site
from .standard import standard_of

_OFFSET = Between(-math.pi, math.pi)


class Standardised:
    """Coordinates in which each ``scaled`` site x is replaced by z = (x - loc) / scale."""

    def __init__(self, target: ModelTarget) -> None:
        self._target = target
        self.scaled: set[str] = set()

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Find x, and each coordinate's term of log |det ∂x/∂z|."""
        return self._mapped(z, is_forward=True)

    def inverse(self, position: Tensor) -> tuple[Tensor, Tensor]:
        """Find z, and each coordinate's term of log |det ∂x/∂z|."""
        return self._mapped(position, is_forward=False)

    def _mapped(self, point: Tensor, is_forward: bool) -> tuple[Tensor, Tensor]:
        parts, layout = self._parts(point), self._target.unconstrained
        log_scales = {name: torch.zeros_like(part) for name, part in parts.items()}

        def free_value(site: Site) -> Tensor:
            given = parts[site.name]
            if site.name in self.scaled and (standard := standard_of(site.core)):
                parts[site.name] = (standard.forward if is_forward else standard.inverse)(given)
                log_scales[site.name] = standard.widths.double().log().expand_as(given)
            return parts[site.name] if is_forward else given

        self._visit(free_value)
        return layout.pack(parts), layout.pack(log_scales)

    def _parts(self, position: Tensor) -> dict[str, Tensor]:
        """Split a position into its sites.

        They stay in float64, so that the way there and back loses nothing to a float32 model.
        """
        layout = self._target.unconstrained
        return {n: position[span].reshape(layout.shapes[n]) for n, span in layout.spans.items()}

    def _visit(self, free_value: Callable[[Site], Tensor]) -> None:
        def on_latent(latent: Latent, site: Site) -> None:
            latent.constrain(site, free_value(site).to(latent.dtype))

        self._target.visit(on_latent)


class Hierarchy(Standardised):
    """Coordinates that standardise the sites whose scales depend on continuous ones.

    Those continuous ones are the ``walked`` sites.

    Both kinds are among ``sites``. If ``is_tied``, the walked may have to move together, as a
    Gamma's shape and rate do to keep its mean.
    """

    def __init__(self, target: ModelTarget, sites: Collection[str], example: Tensor) -> None:
        super().__init__(target)
        self.walked: list[str] = []
        self.is_tied = False
        self._find_dependence(sites, example)

    def _find_dependence(self, sites: Collection[str], example: Tensor) -> None:
        """Find which sites' scales depend on which latents, as far as autograd sees it."""
        parts, found = self._parts(example.detach().clone()), {}
        moving = [name for name in sites if name not in self._target.discrete]

        def free_value(site: Site) -> Tensor:
            standard = standard_of(site.core) if site.name in moving else None
            if standard and standard.scale.requires_grad and standard.scale.isfinite().all():
                found[site.name] = standard
            return parts[site.name]

        with trying_autograd(), torch.enable_grad():
            leaves = [parts[name].requires_grad_() for name in moving]
            try:
                self._visit(free_value)
                if not found:
                    return
                sums = [(x.scale + x.loc if x.is_tied else x.scale).sum() for x in found.values()]
                slopes = torch.autograd.grad(sums, leaves, allow_unused=True)
            except RuntimeError:  # such as NumPy on a latent
                return
        self.scaled, self.is_tied = set(found), any(x.is_tied for x in found.values())
        self.walked = [n for n, slope in zip(moving, slopes, strict=True) if slope is not None]


class Angles:
    """Coordinates in which the circular ones of ``sites``, the ``walked``, have no cut.

    Positions cut the circle open, which may split a mode in two.
    """

    is_tied = False

    def __init__(self, target: ModelTarget, sites: Collection[str]) -> None:
        self.walked = [
            name
            for name, bijection in target.bijections.items()
            if name in sites and _is_circular(bijection)
        ]
        layout = target.unconstrained
        self._is_angle = torch.zeros(layout.size, dtype=torch.bool, device=target.device)
        for name in self.walked:
            self._is_angle[layout.spans[name]] = True

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Find x, and each coordinate's term of log |det ∂x/∂z|."""
        position = torch.where(self._is_angle, _OFFSET.inverse(wrap_angle(z)), z)
        return position, self.inverse(position)[1]

    def inverse(self, position: Tensor) -> tuple[Tensor, Tensor]:
        """Find z, and each coordinate's term of log |det ∂x/∂z|."""
        angles, log_slopes = _OFFSET.forward(position)
        log_det = torch.where(self._is_angle, -log_slopes, 0.0)
        return torch.where(self._is_angle, angles, position), log_det


def _is_circular(bijection: Bijection) -> bool:
    """Whether a site is an angle.

    An interval of one turn is taken for a phase. If it is none, the walk is still valid.
    """
    if isinstance(bijection, Between):
        turns = torch.as_tensor(bijection.upper - bijection.lower) / math.tau
        return bool(((turns - 1).abs() < 0.01).all())
    return isinstance(bijection, Circle)
