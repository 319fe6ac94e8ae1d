"""A GAN whose samples are improved by its own discriminator (Che et al., arXiv:2003.06060).

An ideal discriminator's logit is log(data density / generator density). So if z is drawn from
p(z) exp(logit(G(z))) instead of p(z), then G(z) follows the data wherever the generator reaches.
"""

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from models.generative.common import blobs, draws, fit, minibatch, network, plane, total_variation
from pyro_samplers import Langevin

SPREAD = 0.45


class GAN(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bend, self.discriminator = network(2, 16, 2), network(2, 16, 16, 1)

    def generate(self, z: Tensor) -> Tensor:
        """The skip connection resists collapse onto one blob."""
        return z + self.bend(z)

    def model(self) -> None:
        z = pyro.sample("z", dist.Normal(torch.zeros(2), 1.0).to_event(1))
        pyro.factor("realism", self.discriminator(self.generate(z))[0])


def train() -> GAN:
    gan, points = GAN(), blobs(SPREAD).sample((20_000,))

    def fake_logits() -> Tensor:
        return gan.discriminator(gan.generate(torch.randn(256, 2)))

    def generator_loss() -> Tensor:
        return softplus(-fake_logits()).mean()

    def discriminator_loss() -> Tensor:
        return (softplus(-gan.discriminator(minibatch(points))) + softplus(fake_logits())).mean()

    players = [
        (torch.optim.Adam(gan.discriminator.parameters(), 0.01, (0.5, 0.99)), discriminator_loss),
        (torch.optim.Adam(gan.bend.parameters(), 0.002, (0.5, 0.99)), generator_loss),
    ]
    for _ in range(150):
        for optimizer, loss in players:
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()
    gan.bend.requires_grad_(False)
    fit(gan.discriminator, discriminator_loss, steps=300)  # it catches up with the last generator
    return gan.requires_grad_(False)


def sample(gan: GAN) -> Tensor:
    return gan.generate(draws(Langevin(gan.model))["z"])


def truth(gan: GAN) -> tuple[Tensor, Tensor]:
    """By quadrature over the latent: generated points, and their probabilities when guided."""
    z = plane(6.0)
    points = gan.generate(z)
    return points, (gan.discriminator(points)[:, 0] - z.square().sum(1) / 2).softmax(0)


def distance_to_data(samples: Tensor, reach: float = 4.0, bins: int = 12) -> float:
    """The total variation between histograms. The data's is by quadrature."""
    points, box = plane(reach, 10 * bins), [-reach, reach] * 2
    data = blobs(SPREAD).log_prob(points).softmax(0)
    wanted = torch.histogramdd(points, bins, range=box, weight=data).hist
    found = torch.histogramdd(samples.clamp(-reach, reach), bins, range=box).hist
    return total_variation(found / len(samples), wanted)
