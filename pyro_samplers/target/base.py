"""What a sampler may ask of the distribution that it samples."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from .discrete.lattice import Lattice
from .errors import ModelError
from .layout import Layout

if TYPE_CHECKING:
    from .discrete.enumeration import Enumeration

START_RADIUS = 2.0
#: A standard normal latent for a target that has no continuous one to move. Draws leave it out.
PLACEHOLDER = "(placeholder)"
_NO_PRIOR = "A potential_fn has no prior to propose from. Pass a model, or choose another proposal."


class Evaluation(NamedTuple):
    """The target at one position, all in float64."""

    log_density: Tensor  #: of the unconstrained position, so the Jacobian is included
    log_jacobian: Tensor  #: of the map from the position to ``values``
    values: Tensor  #: the flat constrained values


class Target(ABC):
    """A log density over flat float64 vectors.

    A *position* is unconstrained and laid out by ``unconstrained``; *values* are on the sites' own
    scale and laid out by ``constrained``. ``evaluate``, ``unconstrain``, ``log_prior`` and
    ``sample_prior`` never branch on their argument, so that one recording of them holds everywhere.
    Every method may be called from any thread.
    """

    unconstrained: Layout
    constrained: Layout
    device: torch.device
    discrete: Mapping[str, Lattice] = {}
    enumeration: Enumeration | None = None  #: of the sites that are summed out, and in no layout
    enumeration_fault = ""  #: why sites that are marked for that are sampled instead

    @cached_property
    def drawn(self) -> Layout:
        """The layout of a draw, which has the sites that are summed out too."""
        layout, sites = self.constrained, self.enumeration.sites if self.enumeration else {}
        shapes = layout.shapes | {name: site.shape for name, site in sites.items()}
        if shapes.pop(PLACEHOLDER, None) is None and not sites:
            return layout
        return Layout(shapes, layout.dtypes | {n: x.dtype for n, x in sites.items()}, self.device)

    @cached_property
    def drawn_discrete(self) -> dict[str, Lattice]:
        """The discrete sites of a draw."""
        sites = self.enumeration.sites if self.enumeration else {}
        return {**self.discrete, **{name: x.lattice for name, x in sites.items() if x.lattice}}

    @cached_property
    def is_discrete(self) -> Tensor:
        """Whether each coordinate of a position is discrete."""
        flags = torch.zeros(self.unconstrained.size, dtype=torch.bool, device=self.device)
        for name in self.discrete:
            flags[self.unconstrained.spans[name]] = True
        return flags

    @cached_property
    def has_float32(self) -> bool:
        """Whether any latent is less precise than a position."""
        return set(self.unconstrained.dtypes.values()) != {torch.float64}

    def positive_ordered_columns(self) -> list[Tensor]:
        """The coordinates of each site of positive ordered vectors, with a row for each vector."""
        return []

    def as_given(self, sites: dict[str, Tensor]) -> dict[str, Tensor]:
        """The sites' values, with discrete ones in the dtypes that the model is given."""
        return sites | {name: sites[name].to(kind.dtype) for name, kind in self.discrete.items()}

    def terms(self, position: Tensor) -> Tensor:
        """The log density before it is summed, as one vector."""
        return self.evaluate(position).log_density[None]

    @abstractmethod
    def evaluate(self, position: Tensor) -> Evaluation:
        """Evaluate the target at a position, differentiably.

        The density may be NaN or infinite, and Cholesky may raise.
        """

    @abstractmethod
    def unconstrain(self, values: Tensor) -> Tensor:
        """Find the position of ``values``. It is NaN at each site that is outside its support."""

    def sample_prior(self, held: Mapping[str, Tensor] | None = None) -> Tensor:
        """Draw values from the prior, each site given its parents, except those that are held."""
        raise ModelError(_NO_PRIOR)

    def log_prior(self, values: Tensor, held: Collection[str] = ()) -> Tensor:
        """The log density that ``sample_prior`` draws from, which knows no masks or scales."""
        raise ModelError(_NO_PRIOR)

    @abstractmethod
    def draw_start(self) -> Tensor:
        """Draw one position to start from. Its density need not be finite."""

    @abstractmethod
    def draw_dispersed(self, count: int) -> Tensor:
        """Draw ``(count, size)`` finite positions, spread widely, without running the model."""

    @abstractmethod
    def explain(self, position: Tensor) -> str:
        """Say what is not finite at a position, in sentences; empty if nothing is wrong."""

    def _draw_uniform(self, *batch_shape: int, radius: float = START_RADIUS) -> Tensor:
        shape = (*batch_shape, self.unconstrained.size)
        return torch.empty(shape, dtype=torch.float64, device=self.device).uniform_(-radius, radius)
