"""One sample statement, with its distribution freed from Pyro's wrappers."""

from typing import Any

import torch
from pyro.distributions import Delta, Unit
from pyro.distributions.torch_distribution import ExpandedDistribution, MaskedDistribution
from torch import Tensor
from torch.distributions import Independent

from .errors import ModelError


class Site:
    """A view of a Pyro sample message.

    Attributes:
        fn: The distribution as the handlers left it.
        core: ``fn`` without ``.to_event()``, ``.mask()`` and generic ``.expand()``.
        folded_dims: How many batch dimensions of ``core`` are event dimensions of ``fn``.
        mask: All masks together, aligned with the batch shape of ``core``. None keeps everything.
        scale: The site's scale, aligned in the same way.
        expanded: Whether ``fn`` may have a larger batch shape than ``core``.
        is_deterministic: Whether it is a Delta, as made by ``pyro.deterministic`` and ``reparam``.
    """

    def __init__(self, msg: Any) -> None:
        self.msg = msg
        self.name: str = msg["name"]
        self.fn = self.core = msg["fn"]
        self.mask = None if msg["mask"] is True else msg["mask"]
        self.scale = msg["scale"]
        self.folded_dims = 0
        self.expanded = False
        while self._unwrap():
            self.core = self.core.base_dist
        self.is_deterministic = isinstance(self.core, Delta)
        self.is_latent = not (msg["is_observed"] or self.is_deterministic)
        if self.is_deterministic and not msg["is_observed"]:
            msg["value"] = self.fn.rsample()

    def _unwrap(self) -> bool:
        # Going by log_prob leaves alone a subclass that has a density of its own.
        log_prob = getattr(type(self.core), "log_prob", None)
        if log_prob is Independent.log_prob:
            dims = self.core.reinterpreted_batch_ndims
            self.folded_dims += dims
            self.mask, self.scale = pad_right(self.mask, dims), pad_right(self.scale, dims)
        elif log_prob is MaskedDistribution.log_prob:
            self.mask = _both(self.mask, self.core._mask)
        elif log_prob is ExpandedDistribution.log_prob:
            self.expanded = True
        elif not hasattr(self.core, "log_prob"):
            raise ModelError(
                f"Site {self.name!r} has no log_prob. Pass pyro.sample a distribution."
            )
        else:
            return False
        return True

    @property
    def value(self) -> Any:
        return self.msg["value"]

    @value.setter
    def value(self, value: Tensor) -> None:
        self.msg["value"] = value

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.fn.batch_shape, *self.fn.event_shape))

    @property
    def is_factor(self) -> bool:
        return isinstance(self.core, Unit)


def pad_right(operand: Any, dims: int) -> Any:
    """Append dimensions of size one to a tensor; anything else broadcasts as it is."""
    if dims and isinstance(operand, Tensor) and operand.dim():
        return operand.reshape(operand.shape + (1,) * dims)
    return operand


def _both(outer: Tensor | bool | None, inner: Tensor | bool) -> Tensor | bool | None:
    if outer is False or inner is False:
        return False
    if inner is True:
        return outer
    return inner if outer is None else outer & inner
