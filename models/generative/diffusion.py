"""A score learned by denoising at many noise levels (Song and Ermon, arXiv:1907.05600).

The blobs are too far apart for Langevin to cross between them, so only annealing can weigh them.
"""

import math

import torch
from torch import Tensor, nn

from models.generative.common import blobs, fit, minibatch, network
from pyro_samplers import annealed_langevin

SPREAD, HIGHEST, LOWEST = 0.2, 3.0, 0.1


class Score(nn.Module):
    """That of a standard normal with the same noise, plus a learned correction."""

    def __init__(self) -> None:
        super().__init__()
        self.net = network(3, 32, 32, 2)

    def forward(self, x: Tensor, level: Tensor) -> Tensor:
        variance = 1 + level**2
        inputs = torch.cat([x / variance.sqrt(), level.log().expand(len(x), 1)], 1)
        return self.net(inputs) / (level * variance.sqrt()) - x / variance


def levels(count: int = 10) -> Tensor:
    return torch.logspace(math.log10(HIGHEST), math.log10(LOWEST), count)


def train() -> Score:
    score, points = Score(), blobs(SPREAD).sample((50_000,))

    def denoising_loss() -> Tensor:
        x = minibatch(points, 512)
        level, noise = LOWEST * (HIGHEST / LOWEST) ** torch.rand(len(x), 1), torch.randn_like(x)
        return (level * score(x + level * noise, level) + noise).square().mean()

    fit(score, denoising_loss, steps=1500)
    return score.requires_grad_(False)


def sample(score: Score, count: int = 1000, keep_levels: bool = False) -> Tensor:
    start = HIGHEST * torch.randn(count, 2)
    return annealed_langevin(score, start, levels(), keep_levels=keep_levels)


def truth(x: Tensor, level: Tensor) -> Tensor:
    """The score in closed form, as noise only widens each blob."""
    noisy = blobs(math.hypot(SPREAD, level))
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return torch.autograd.grad(noisy.log_prob(x).sum(), x)[0]
