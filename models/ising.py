"""A binary image under noise, with an Ising prior by which neighbours on a torus tend to agree."""

import numpy as np
import pyro
import pyro.distributions as dist
from torch import Tensor

from models.common import Answer, Moments, integrate, tensors

COUPLING, NOISE = 0.3, 2.0


def model(image: Tensor) -> None:
    with pyro.plate("row", image.shape[0], dim=-2), pyro.plate("column", image.shape[1], dim=-1):
        spins = 2 * pyro.sample("pixel", dist.Bernoulli(0.5)) - 1
        # Left unsummed, the bonds show which pixels can be drawn together.
        pyro.factor("below", COUPLING * spins * spins.roll(1, -2))
        pyro.factor("beside", COUPLING * spins * spins.roll(1, -1))
        pyro.sample("image", dist.Normal(spins, NOISE), obs=image)


def simulate(side: int = 4, seed: int = 0) -> tuple[np.ndarray]:
    halves = np.where(np.arange(side) < side // 2, -1.0, 1.0)
    return (np.random.default_rng(seed).normal(halves, NOISE, size=(side, side)),)


def data() -> tuple[Tensor, ...]:
    return tensors(*simulate())


def answer() -> Answer:
    """A sum over all 65,536 images."""
    (image,) = simulate()
    pixels = np.arange(2**image.size)[:, None] >> np.arange(image.size) & 1
    spins = 2 * pixels.reshape(-1, *image.shape) - 1
    bonds = spins * (np.roll(spins, 1, 1) + np.roll(spins, 1, 2))
    log_density = (COUPLING * bonds + spins * image / NOISE**2).sum((1, 2))
    mean, sd = integrate(log_density, pixels)
    return {"pixel": Moments(np.reshape(mean, image.shape), np.reshape(sd, image.shape))}
