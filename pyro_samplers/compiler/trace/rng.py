"""Random numbers from a private generator.

Saving and restoring torch's global generator instead would rewind other threads' streams.
"""

from __future__ import annotations

from typing import Any

import torch

from .dispatch import DispatchMode

_FILLS = {"rand_like": "uniform_", "randn_like": "normal_"}
_FACTORIES = {"rand", "randn", "randint", "randperm"}


def call_with(generator: torch.Generator, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call an ATen operator, with ``generator`` in place of the global one if it draws."""
    if torch.Tag.nondeterministic_seeded not in operator.tags or any(
        isinstance(arg, torch.Generator) or _is_off_cpu(arg) for arg in (*args, *kwargs.values())
    ):
        return operator(*args, **kwargs)
    name = operator.overloadpacket.__name__
    names = [argument.name for argument in operator._schema.arguments]
    if name in _FILLS and "generator" not in names:
        return getattr(torch.empty_like(*args, **kwargs), _FILLS[name])(generator=generator)
    if "generator" in names[len(args) :]:
        return operator(*args, **kwargs | {"generator": generator})
    if name in _FACTORIES:
        return operator.overloadpacket(*args, **kwargs, generator=generator)
    return operator(*args, **kwargs)


def _is_off_cpu(value: Any) -> bool:
    device = value.device if isinstance(value, torch.Tensor) else value
    return isinstance(device, torch.device) and device.type != "cpu"


class SameDraws(DispatchMode):
    """A mode in each new instance of which torch draws the same numbers on this thread."""

    def __init__(self) -> None:
        super().__init__()
        self._generator = torch.Generator()

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return call_with(self._generator, operator, args, kwargs or {})
