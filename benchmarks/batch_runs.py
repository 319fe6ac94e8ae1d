"""Many chains as one batch: of a neural energy, and of a logistic regression."""

import pyro
import torch
from torch import Tensor, nn

from benchmarks.plan import Job
from benchmarks.reference.database import Arrays
from benchmarks.timing import Figures, cold_and_warm, seconds
from benchmarks.width.data import logistic as simulate
from benchmarks.width.pyro_models import logistic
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


def race(job: Job) -> Figures:
    """Default Langevin on the logistic regression, for ``benchmarks.gpu``."""
    _, rows, device = job.posterior.split("-")
    torch.set_default_device(device)
    args = [torch.tensor(array, dtype=torch.float32) for array in simulate(int(rows))]

    def run(seed: int) -> Arrays:
        pyro.set_rng_seed(seed)
        kernel = Langevin(logistic)
        mcmc = MCMC(kernel, job.draws, num_chains=job.chains, vectorize=True, disable_progbar=True)
        mcmc.run(*args)
        notes["vectorised"] = "as one batch" in kernel.backend_reason
        return {n: x.numpy(force=True) for n, x in mcmc.get_samples(group_by_chain=True).items()}

    notes: Figures = {"device": torch.cuda.get_device_name() if device == "cuda" else device}
    return cold_and_warm(lambda: run, job, set_up_compiles=False) | notes
