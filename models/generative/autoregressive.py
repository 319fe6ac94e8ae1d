"""A neural autoregressive model of eight bits, p(x) = ∏ p(x[t] | x[:t]).

Drawing forward is easy. Filling in a gap is not, as the bits after it are evidence too.
"""

from collections.abc import Sequence

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn

from models.generative.common import draws, fit, minibatch, network
from pyro_samplers import Gibbs, ancestral_sample

LENGTH, FLIP = 8, 0.1
Gappy = Sequence[int | None]


def data(count: int = 4000) -> Tensor:
    """Stripes such as 00110011: each bit is unlike the one two before, but for a rare flip."""
    bits = list(torch.rand(2, count) < 0.5)
    while len(bits) < LENGTH:
        bits.append(~bits[-2] ^ (torch.rand(count) < FLIP))
    return torch.stack(bits, 1).to(torch.get_default_dtype())


class Autoregressive(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.net = network(LENGTH, 16, LENGTH)
        self.register_buffer("earlier", torch.ones(LENGTH, LENGTH).tril(-1))

    def logits(self, x: Tensor) -> Tensor:
        """Output t comes from a copy of the input in which only the bits before t show."""
        return self.net((2 * x[..., None, :] - 1) * self.earlier).diagonal(dim1=-2, dim2=-1)

    def log_prob(self, x: Tensor) -> Tensor:
        return dist.Bernoulli(logits=self.logits(x)).log_prob(x).sum(-1)

    def model(self, known: Gappy = (None,) * LENGTH) -> None:
        x = torch.zeros(LENGTH)
        for t, (bit, place) in enumerate(zip(known, torch.eye(LENGTH), strict=True)):
            seen = None if bit is None else torch.tensor(float(bit))
            x = x + place * pyro.sample(f"x{t}", dist.Bernoulli(logits=self.logits(x)[t]), obs=seen)


def train() -> Autoregressive:
    net, sequences = Autoregressive(), data()
    fit(net, lambda: -net.log_prob(minibatch(sequences, 128)).mean(), steps=250, rate=0.03)
    return net.requires_grad_(False)


def sample(net: Autoregressive, count: int = 4000) -> Tensor:
    sites = ancestral_sample(net.model, num_samples=count)
    return torch.stack([sites[f"x{t}"] for t in range(LENGTH)], 1)


def fill(net: Autoregressive, known: Gappy, count: int = 4000) -> Tensor:
    """Whole sequences, with each None of ``known`` drawn given all the other bits."""
    sites = draws(Gibbs(net.model), known, count=count)
    columns = [
        sites[f"x{t}"] if bit is None else torch.full((count,), float(bit))
        for t, bit in enumerate(known)
    ]
    return torch.stack(columns, 1)


def truth(net: Autoregressive, known: Gappy = (None,) * LENGTH) -> tuple[Tensor, Tensor]:
    """By enumeration: the sequences that agree with ``known``, and their probabilities."""
    choices = [torch.tensor([0.0, 1.0] if bit is None else [float(bit)]) for bit in known]
    sequences = torch.cartesian_prod(*choices)
    return sequences, net.log_prob(sequences).softmax(0)
