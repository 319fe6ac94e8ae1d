"""Makers of small models, for the tests of the target layer."""

import pyro
import pyro.distributions as dist
import torch

from pyro_samplers.target import ModelTarget

Y = torch.tensor([1.0, 2.0, 3.0])


def observing(make, data, plate=None):
    """A standard normal latent, and data observed from ``make(latent)``."""

    def model():
        fn = make(pyro.sample("x", dist.Normal(0.0, 1.0)))
        if plate is None:
            return pyro.sample("y", fn, obs=data)
        with pyro.plate("rows", plate):
            return pyro.sample("y", fn, obs=data)

    return model


def log_density(model, *numbers):
    target = ModelTarget(model, allow_discrete=True)
    return target.evaluate(torch.tensor(numbers, dtype=torch.float64)).log_density.item()
