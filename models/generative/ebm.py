"""An energy-based model, p(x) ∝ exp(-E(x)), trained by maximum likelihood and then sampled."""

from torch import Tensor, nn

from models.generative.common import blobs, draws, network, plane
from pyro_samplers import EnergyModel, Langevin, TrainingHistory, train_ebm

SPREAD = 0.5


class Energy(nn.Module):
    """The quadratic term keeps the density proper far from the data."""

    def __init__(self) -> None:
        super().__init__()
        self.net = network(2, 16, 16, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.net(x)[:, 0] + x.square().sum(1) / 2


def train() -> tuple[Energy, TrainingHistory]:
    energy, points = Energy(), blobs(SPREAD).sample((20_000,))
    history = train_ebm(energy, points, num_iterations=300, batch_size=512, disable_progbar=True)
    return energy.requires_grad_(False), history


def sample(energy: Energy) -> Tensor:
    return draws(Langevin(EnergyModel(energy, shape=2)))["x"]


def truth(energy: Energy, reach: float = 6.0) -> tuple[Tensor, Tensor]:
    """By quadrature: the cells of a grid, and the probability that the energy gives to each."""
    points = plane(reach)
    return points, (-energy(points)).softmax(0)
