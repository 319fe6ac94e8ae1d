"""The prior of a model, over the same positions as its posterior."""

from collections.abc import Collection

import torch
from torch import Tensor

from .base import Evaluation
from .density import total
from .latent import Latent
from .model import ModelTarget
from .site import Site


class PriorTarget(ModelTarget):
    """The density that ``sample_prior`` draws from, which knows no masks or scales."""

    def __init__(self, posterior: ModelTarget) -> None:
        vars(self).update(vars(posterior))

    @property
    def order(self) -> list[str]:
        """The latents in the order in which the model samples them."""
        return list(self._latents)

    def evaluate(self, position: Tensor) -> Evaluation:
        values, densities, jacobians = self._parts(position)
        log_jacobian = self.add_up(map(total, jacobians.values()))
        log_density = self.add_up(map(total, densities)) + log_jacobian
        return Evaluation(log_density, log_jacobian, self.constrained.pack(values))

    def terms(self, position: Tensor) -> Tensor:
        _, densities, jacobians = self._parts(position)
        return torch.cat([part.reshape(-1).double() for part in (*densities, *jacobians.values())])

    def log_jacobian(self, sites: Collection[str], position: Tensor) -> Tensor:
        """The log Jacobian of these sites alone."""
        jacobians = self._parts(position)[2]
        return self.add_up(total(jacobians[name]) for name in sites if name in jacobians)

    def _parts(self, position: Tensor) -> tuple[dict[str, Tensor], list[Tensor], dict[str, Tensor]]:
        free = self.unconstrained.unpack(position)
        values, densities, jacobians = {}, [], {}

        def on_latent(latent: Latent, site: Site) -> None:
            log_jacobian = latent.constrain(site, free[site.name])
            values[site.name] = site.value
            densities.append(self._terms_of(site))
            if log_jacobian is not None:
                jacobians[site.name] = log_jacobian

        self.visit(on_latent)
        return values, densities, jacobians
