"""Latents whose location or scale a discrete latent sets, as in a spike-and-slab prior."""

from collections.abc import Collection, Iterator
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from ..errors import FAILED_EVALUATION
from ..model import ModelTarget
from ..reparameterisations import Standardised
from ..site import Site
from ..standard import Standard, standard_of

_PRIOR_DRAWS = 5
_LARGE_CONTRAST = 30.0
_SHIFT_PER_CONTRAST = 10.0  # a shift by so many scales is as hard on a kernel as a doubled scale


class Switches(Standardised):
    """Coordinates in which the sites that discrete ones shift or scale are standardised.

    Attributes:
        switching: The discrete sites that may do so.
        spiked: Those of the ``scaled`` sites that change so much that no one step size suits them.
    """

    def __init__(self, target: ModelTarget, example: Tensor) -> None:
        super().__init__(target)
        self.switching: list[str] = []
        self.spiked: list[str] = []
        self._discrete_before: dict[str, list[str]] = {}
        if not self._contrasts(example):
            return
        # How large the change is may depend on other latents, which the example says little of.
        draws = target.draw_dispersed(2 * _PRIOR_DRAWS)[1::2].where(~target.is_discrete, example)
        found = [self._contrasts(position) for position in draws]
        for name, before in self._discrete_before.items():
            if any(contrasts := [each.get(name, 0.0) for each in found]):
                self.scaled.add(name)
                self.switching = before
                self.spiked += [name] if np.median(contrasts) > _LARGE_CONTRAST else []

    def _contrasts(self, position: Tensor) -> dict[str, float]:
        """The widest scale over the narrowest, for each site that the discrete values change."""
        here = self._standards(position)
        found: dict[str, float] = {}
        for other in self._with_other_values(position) if here else ():
            there = self._standards(other)
            if changed := [n for n in here if n in there and _contrast(here[n], there[n])]:
                # A site whose scale is set by one that changes has to follow it.
                following = self._standards(other, centred=changed)
                here_centred = self._standards(position, centred=changed)
                pairs = {n: (here[n], there[n]) for n in changed} | {
                    n: (here_centred[n], standard)
                    for n, standard in following.items()
                    if n in here_centred and not standard.scale.equal(here_centred[n].scale)
                }
                found |= {n: max(_contrast(*pair), found.get(n, 0.0)) for n, pair in pairs.items()}
        return found

    def _standards(self, position: Tensor, centred: Collection[str] = ()) -> dict[str, Standard]:
        """The locations and scales of the sites that follow a discrete one.

        The ``centred`` are put at loc + scale.
        """
        parts, discrete, found = self._parts(position), [], {}

        def free_value(site: Site) -> Tensor:
            x = parts[site.name]
            if site.name in self._target.discrete:
                discrete.append(site.name)
            elif discrete and x.numel() and (standard := standard_of(site.core)):
                found[site.name] = standard
                self._discrete_before.setdefault(site.name, discrete[:])
                return standard.forward(torch.ones_like(x)) if site.name in centred else x
            return x

        # The model need not be able to run at values that its chains never try.
        with torch.no_grad(), suppress(*FAILED_EVALUATION, RuntimeError, ValueError, IndexError):
            self._visit(free_value)
        return found

    def _with_other_values(self, position: Tensor) -> Iterator[Tensor]:
        """The least discrete values, the greatest, and two random sets."""
        low = position.numpy(force=True).copy()
        sizes = np.ones(len(low), dtype=np.int64)
        for name, lattice in self._target.discrete.items():
            span = self._target.unconstrained.spans[name]
            sizes[span] = lattice.size or np.maximum(low[span] - lattice.low, 0) + 2
            low[span] = lattice.low
        random = np.random.default_rng(0).integers(sizes, size=(2, len(low)))
        return iter(position.new_tensor(np.unique(low + [0 * sizes, sizes - 1, *random], axis=0)))


def _contrast(first: Standard, second: Standard) -> float:
    """The largest contrast of scales over the elements, or 0 if none differs."""
    scales = first.widths, second.widths
    shift = (first.loc - second.loc).abs() / _SHIFT_PER_CONTRAST
    contrast = (shift + torch.maximum(*scales)) / torch.minimum(*scales)
    largest = float(contrast.nan_to_num(0.0, 0.0).max())
    return largest if largest > 1 else 0.0
