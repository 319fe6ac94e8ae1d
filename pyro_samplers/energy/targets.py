"""An energy or a score as a Pyro model, which every kernel takes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from .. import options
from ..diagnostics.warning import warn
from .networks import Network, as_batch, as_points, checked, energies, evaluating, scores

_PROBES = 64
_TOLERATED_MISMATCH = 0.05


class EnergyModel:
    """The Pyro model p(x) ∝ exp(-energy(x)), with the one site "x".

    A module is called in evaluation mode, and x takes the dtype and device of its weights.

    >>> from pyro_samplers import MCMC, EnergyModel, Langevin
    >>> model = EnergyModel(lambda x: x.pow(4).sum(1), shape=2)
    >>> mcmc = MCMC(Langevin(model), num_samples=500, disable_progbar=True)
    >>> mcmc.run()
    >>> mcmc.get_samples()["x"].shape
    torch.Size([500, 2])

    Args:
        energy: A module or a function, from a batch of points to one number for each.
        shape: Of one point.
    """

    def __init__(self, energy: Network, shape: int | Sequence[int]) -> None:
        self.energy, self.shape = checked("energy", energy), _as_shape(shape)
        self._zero = as_points("shape", torch.zeros(self.shape), energy)

    def __call__(self) -> None:
        # Pyro's ImproperUniform has no dtype or device. A masked distribution is as flat.
        flat = dist.Normal(self._zero, torch.ones_like(self._zero)).to_event().mask(False)
        point = pyro.sample("x", flat)
        with evaluating(self.energy):
            pyro.factor("minus_energy", -energies(self.energy, point[None])[0])


class ScoreModel(EnergyModel):
    """The Pyro model, with the one site "x", whose log density has the gradient ``score(x)``.

    The log density is the line integral log p(x) = ∫₀¹ score(c + t (x - c)) · (x - c) dt, by
    Gauss-Legendre quadrature in one batch. It is right if the score is smooth and is a gradient. A
    learned one seldom quite is, and then this warns; ``annealed_langevin`` follows any score.

    Args:
        score: A module or a function, from a batch of points to a batch of the same shape.
        shape: Of one point.
        centre: c, best in the midst of the density.
        scale: About how far the density reaches from there. It only places the points of the check.
        num_nodes: Of the quadrature.
    """

    def __init__(
        self,
        score: Network,
        shape: int | Sequence[int],
        *,
        centre: Any = 0.0,
        scale: float = 1.0,
        num_nodes: int = 32,
    ) -> None:
        super().__init__(self._line_integral, shape)
        self.score = checked("score", score)
        self._zero = as_points("shape", self._zero, score)
        self._centre = as_points("centre", centre, score).to(self._zero)
        if self._centre.shape not in (self.shape, ()):
            raise ValueError(f"centre must be a number or have the shape {self.shape}.")
        nodes, weights = np.polynomial.legendre.leggauss(options.count("num_nodes", num_nodes))
        self._nodes = self._zero.new_tensor((nodes + 1) / 2).reshape(-1, *[1] * len(self.shape))
        self._weights = self._zero.new_tensor(weights / 2)
        noise = self._zero.new_tensor(np.random.default_rng(0).normal(size=(_PROBES, *self.shape)))
        mismatch = self.mismatch(self._centre + options.positive("scale", scale) * noise)
        if not mismatch <= _TOLERATED_MISMATCH:
            warn(
                [
                    f"The score differs by {mismatch:.0%} from the gradient of its line integral. "
                    "It is not a gradient, is too rough for num_nodes, or leaves torch. "
                    "annealed_langevin follows it as it is."
                ]
            )

    def mismatch(self, points: Any) -> float:
        """The relative error of the model's gradient against the score, over a batch of points."""
        with torch.enable_grad(), evaluating(self.score):
            batch = as_batch("points", points, self.score).to(self._zero).requires_grad_()
            (gradient,) = torch.autograd.grad(-self._line_integral(batch).sum(), batch)
            wanted = scores(self.score, batch.detach()).detach()
        return float((gradient - wanted).norm() / wanted.norm())

    def _line_integral(self, points: Tensor) -> Tensor:
        offsets = (points - self._centre)[:, None]
        path = self._centre + self._nodes * offsets
        with evaluating(self.score):
            along = scores(self.score, path.flatten(0, 1)).reshape(path.shape) * offsets
        return -along.reshape(*path.shape[:2], -1).sum(2) @ self._weights


def _as_shape(shape: Any) -> tuple[int, ...]:
    sizes = shape if isinstance(shape, list | tuple) else [shape]
    return tuple(options.count("shape", size, otherwise=", or a tuple of them") for size in sizes)
