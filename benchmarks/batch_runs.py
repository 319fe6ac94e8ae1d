"""Many chains of a neural energy: as one batch, one by one on torch, and in native code."""

import pyro
import torch
from torch import Tensor, nn

from benchmarks.plan import Job
from benchmarks.timing import Figures, seconds
from pyro_samplers import MCMC, Langevin

CHAINS, SIZE = 256, 8


class Energy(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        layers = nn.Linear(SIZE, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU()
        self.network = nn.Sequential(*layers, nn.Linear(width, 1))

    def forward(self, params: dict[str, Tensor]) -> Tensor:
        return self.network(params["x"]).sum() + params["x"].square().sum() / 2


def transitions_per_second(energy: Energy, chains: int, backend: str, draws: int) -> float:
    """Of MALA on one thread, through the whole driver, after set-up."""
    kernel = Langevin(potential_fn=energy, num_steps=1, step_size=0.3, thinning=1, backend=backend)
    starts = {"x": torch.randn(chains, SIZE).squeeze(0)}
    options = {"vectorize": backend == "torch" and chains > 1, "num_threads": 1}
    mcmc = MCMC(kernel, 1, 0, starts, chains, disable_progbar=True, **options)
    mcmc.run()
    return chains * draws / seconds(lambda: mcmc.extend(draws))


def vectorised_chains(job: Job) -> Figures:
    pyro.set_rng_seed(job.seed)
    energy = Energy(int(job.posterior.removeprefix("width-")))
    figures = {
        "batch": transitions_per_second(energy, CHAINS, "torch", draws=256),
        "one_by_one": transitions_per_second(energy, 1, "torch", draws=1024),
        "native": transitions_per_second(energy, 1, "native", draws=4096),
    }
    return figures | {"ratio": figures["batch"] / figures["one_by_one"]}
