"""Does once what a model's loop does at every step, so that its recording stays short."""

from __future__ import annotations

import copy
import re
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.overrides import TorchFunctionMode

from ..constraints.supports import is_users
from ..site import Site

_PURE = frozenset(
    """__getitem__ __pow__ __rsub__ __rdiv__ __rtruediv__ __matmul__ __eq__ add sub mul div neg pow
    exp log sqrt sigmoid softmax log_softmax logsumexp sum where eq tensor broadcast_tensors expand
    reshape unsqueeze squeeze stack matmul long float double to arange""".split()
)
_WRITES = re.compile(r"[^_].*_|__(set.*|i(add|sub|mul|truediv|floordiv|mod|pow|and|or|xor))__")
_PLAIN = {int, float, bool, str, type(None), type(...), torch.dtype, torch.device, torch.Size}


class CommonSubexpressions(TorchFunctionMode):
    """A context in which a pure function of the same tensors gives the same tensor again.

    It is wrong for code that writes into a result that it has been given twice.
    """

    def __init__(self) -> None:
        super().__init__()
        self._known: dict[Hashable, Any] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _PURE and "out" not in kwargs:
            options = _identity(tuple(kwargs.items())) if kwargs else None
            key = func, torch.is_grad_enabled(), _identity(args), options
            if (known := self._known.get(key)) is None:
                # The arguments are kept alive, so that their ids stay their own.
                known = self._known[key] = func(*args, **kwargs), args, kwargs
            return known[0]
        if name != "__get__" and (_WRITES.fullmatch(name) or {"out", "inplace"} & kwargs.keys()):
            self._known.clear()
        return func(*args, **kwargs)


def _identity(value: Any) -> Any:
    """Equal for the same tensors and for equal plain values, and never for anything else."""
    if (kind := type(value)) in _PLAIN:
        return kind, value
    if kind is tuple or kind is list:
        return kind, *[id(x) if type(x) is Tensor else _identity(x) for x in value]
    if isinstance(value, Tensor):
        return id(value)
    if kind is slice:
        return kind, _identity((value.start, value.stop, value.step))
    if isinstance(value, Distribution):
        return kind, _identity(tuple(vars(value).items()))
    return object()


def likeness(site: Site) -> Any:
    """Equal for sites that can be ``stacked``."""
    fn, msg = site.core, site.msg
    if is_users(type(fn)) or msg["args"] or msg["kwargs"] or not isinstance(site.value, Tensor):
        return object()
    free = _parameters(fn)
    return (
        type(fn),
        *[_shape(x) if name in free else (name, _identity(x)) for name, x in vars(fn).items()],
        *map(_shape, (site.value, site.mask, site.scale)),
        (site.is_latent, site.expanded, site.folded_dims, site.fn.batch_shape),
    )


def stacked(sites: Sequence[Site], batch_dims: int) -> Site:
    """One site for like ones, which lie along a new dimension to the left of ``batch_dims``."""

    def joined(parts: list[Any], event_dims: int) -> Any:
        first = parts[0]
        if not isinstance(first, Tensor) or all(part is first for part in parts):
            return first
        padding = (1,) * (batch_dims + event_dims - first.dim())
        return torch.stack(parts).reshape(len(parts), *padding, *first.shape)

    site, fn = copy.copy(sites[0]), sites[0].core
    site.msg = site.msg | {"value": joined([x.value for x in sites], len(fn.event_shape))}
    site.mask, site.scale = joined([x.mask for x in sites], 0), joined([x.scale for x in sites], 0)
    rank, own = len(fn.batch_shape), vars(fn)
    parameters = {
        name: joined([vars(x.core)[name] for x in sites], own[name].dim() - rank)
        for name in _parameters(fn)
    }
    if any(value is not own[name] for name, value in parameters.items()):
        shape = torch.Size((len(sites), *[1] * (batch_dims - rank), *fn.batch_shape))
        site.core = copy.copy(fn)
        vars(site.core).update(
            {name: x.expand(shape + own[name].shape[rank:]) for name, x in parameters.items()},
            _batch_shape=shape,
        )
    return site


def _parameters(fn: Any) -> list[str]:
    """The tensors that a distribution holds for each element of its batch."""
    names = ("_param", "log_factor", *getattr(fn, "arg_constraints", ()))
    return [name for name in dict.fromkeys(names) if isinstance(vars(fn).get(name), Tensor)]


def _shape(value: Any) -> Hashable:
    return (value.shape, value.dtype) if isinstance(value, Tensor) else _identity(value)
