"""Calling a user's network on a batch of points."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from ..target import as_tensor

Network = Callable[..., Any]


def checked(name: str, network: Any) -> Network:
    if isinstance(network, type) or not callable(network):
        raise ValueError(f"{name} must be a torch module or a function, not {network!r}.")
    return network


def as_points(name: str, value: Any, network: Network) -> Tensor:
    """Convert points to a tensor, with the dtype and device of the network's weights, if any."""
    try:
        points = as_tensor(value if hasattr(value, "__array__") else _nested(value)).detach()
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{name} must be a tensor of numbers: {error}") from None
    if isinstance(network, nn.Module):
        weights = chain(network.parameters(), network.buffers())
        points = points.to(next((w for w in weights if w.is_floating_point()), points))
    points = points if points.is_floating_point() else points.to(torch.get_default_dtype())
    if not points.numel():
        raise ValueError(f"{name} is empty.")
    if not points.isfinite().all():
        raise ValueError(f"{name} holds NaN or infinity.")
    return points


def as_batch(name: str, value: Any, network: Network) -> Tensor:
    points = as_points(name, value, network)
    if not points.dim():
        raise ValueError(f"{name} must have one point in each row, and is a single number.")
    return points


def _nested(value: Any) -> Any:
    """Turn arrays into nested lists, since torch does not stack a list of arrays itself."""
    if isinstance(value, list | tuple):
        return [_nested(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


@contextmanager
def evaluating(network: Network) -> Iterator[None]:
    """Put a network in evaluation mode for the length of the context.

    Dropout or batch statistics would make a point's density differ from call to call.
    """
    parts = network.modules() if isinstance(network, nn.Module) else ()
    training = [part for part in parts if part.training]
    for part in training:
        part.training = False
    try:
        yield
    finally:
        for part in training:
            part.training = True


def energies(energy: Network, points: Tensor) -> Tensor:
    found = as_tensor(energy(points))
    if found.numel() != len(points):
        raise ValueError(
            f"energy must give one number for each row, but gave shape {tuple(found.shape)} for a "
            f"batch of shape {tuple(points.shape)}. Sum over all axes but the first."
        )
    return found.reshape(len(points))


def scores(score: Network, points: Tensor, *args: Tensor) -> Tensor:
    found = as_tensor(score(points, *args))
    if found.shape != points.shape:
        raise ValueError(
            f"score must give a gradient for each row, but gave shape {tuple(found.shape)} for a "
            f"batch of shape {tuple(points.shape)}."
        )
    return found.to(points)
