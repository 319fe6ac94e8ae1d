"""What the generative examples share: toy data, a small network, a training loop and a grid."""

from collections.abc import Callable
from itertools import pairwise

import pyro.distributions as dist
import torch
from torch import Tensor, nn

from pyro_samplers import MCMC, Kernel

CENTRES = [[-1.2, -0.7], [1.2, -0.7], [0.0, 1.4]]
WEIGHTS = [0.5, 0.3, 0.2]


def blobs(spread: float) -> dist.Distribution:
    """Three Gaussians in the plane, of unequal weight."""
    parts = dist.Normal(torch.tensor(CENTRES), spread).to_event(1)
    return dist.MixtureSameFamily(dist.Categorical(torch.tensor(WEIGHTS)), parts)


def nearest_blob(points: Tensor) -> Tensor:
    """One-hot, along a new last axis."""
    distances = (points[..., None, :] - points.new_tensor(CENTRES)).norm(dim=-1)
    return nn.functional.one_hot(distances.argmin(-1), len(CENTRES)).to(points)


def network(*sizes: int) -> nn.Sequential:
    layers = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.SiLU())]
    return nn.Sequential(*layers[:-1])


def minibatch(data: Tensor, size: int = 256) -> Tensor:
    return data[torch.randint(len(data), (size,))]


def fit(module: nn.Module, loss: Callable[[], Tensor], steps: int, rate: float = 0.02) -> None:
    optimizer = torch.optim.Adam(module.parameters(), rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
        schedule.step()


def draws(kernel: Kernel, *args: object, count: int = 4000) -> dict[str, Tensor]:
    mcmc = MCMC(kernel, num_samples=count, warmup_steps=300, disable_progbar=True)
    mcmc.run(*args)
    return mcmc.get_samples()


def plane(reach: float, points: int = 160) -> Tensor:
    """The midpoints of a square grid's cells, one in each row."""
    axis = reach * ((torch.arange(points) + 0.5) * 2 / points - 1)
    return torch.cartesian_prod(axis, axis)


def total_variation(p: Tensor, q: Tensor) -> float:
    return float((p - q).abs().sum() / 2)
