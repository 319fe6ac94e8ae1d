"""A variational autoencoder (Kingma and Welling, arXiv:1312.6114) for points along a horseshoe.

The encoder only approximates the posterior of the latent. As a proposal it gives the exact one.
"""

from typing import NamedTuple

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn

from models.generative.common import draws, fit, minibatch, network
from pyro_samplers import SIR, Particles, importance_sample

NOISE = 0.2
#: A little inside the horseshoe, where the encoder has seen few points.
POINT = [0.55, 0.2]


def data(count: int = 4000) -> Tensor:
    angle = 2.3 * (2 * torch.rand(count) - 1)
    return torch.stack([angle.sin(), angle.cos()], 1) + NOISE * torch.randn(count, 2)


class VAE(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder, self.decoder = network(2, 16, 16, 2), network(1, 16, 16, 2)

    def encode(self, x: Tensor) -> dist.Distribution:
        """Its tails are heavier than the prior's, which bounds the importance weights."""
        loc, log_scale = self.encoder(x).unbind(-1)
        return dist.StudentT(4.0, loc, (log_scale - 1).exp())

    def decode(self, z: Tensor) -> dist.Distribution:
        return dist.Normal(self.decoder(z[..., None]), NOISE).to_event(1)

    def log_joint(self, z: Tensor, x: Tensor) -> Tensor:
        return dist.Normal(0.0, 1.0).log_prob(z) + self.decode(z).log_prob(x)

    def model(self, x: Tensor) -> None:
        z = pyro.sample("z", dist.Normal(0.0, 1.0))
        pyro.sample("x", self.decode(z), obs=x)


def train() -> VAE:
    vae, points = VAE(), data()

    def minus_elbo() -> Tensor:
        x = minibatch(points)
        encoded = vae.encode(x)
        z = encoded.rsample()
        return (encoded.log_prob(z) - vae.log_joint(z, x)).mean()

    fit(vae, minus_elbo, steps=400)
    return vae.requires_grad_(False)


def posterior(vae: VAE, x: Tensor) -> Tensor:
    return draws(SIR(vae.model, proposal=vae.encode(x)), x)["z"]


def evidence(vae: VAE, x: Tensor) -> Particles:
    return importance_sample(vae.model, x, proposal=vae.encode(x), num_particles=20_000)


class Truth(NamedTuple):
    z: Tensor
    density: Tensor
    log_evidence: float
    elbo: float


def truth(vae: VAE, x: Tensor) -> Truth:
    """By quadrature over the latent."""
    z = torch.linspace(-30, 30, 30_001)
    log_joint, log_encoded = vae.log_joint(z, x), vae.encode(x).log_prob(z)
    evidence = torch.trapezoid(log_joint.exp(), z)
    elbo = torch.trapezoid(log_encoded.exp() * (log_joint - log_encoded), z)
    return Truth(z, log_joint.exp() / evidence, float(evidence.log()), float(elbo))
