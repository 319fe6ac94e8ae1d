"""Which measurements there are, and how long each may take."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from benchmarks.applied.families import MODELS as APPLIED
from benchmarks.discrete.data import DATA
from benchmarks.reference.database import NAMES
from benchmarks.width.data import SIMULATORS

KERNELS = ("Langevin", "MetropolisHastings", "SIR", "NUTS", "PlainLangevin")
STOCK_KERNELS = tuple(f"{kernel}-stock" for kernel in KERNELS)  # in pyro.infer.MCMC
PEERS = ("nutpie", "nutpie-low-rank", "numpyro-dense", "stanli", "stanli-dense")
PYRO_NUTS = "pyro-nuts-tuned"
WIDTH_PEER = "numpyro"
DISCRETE_PEERS = ("pymc", "numpyro")
APPLIED_KERNELS = ("Langevin", "NUTS")
APPLIED_PEERS = ("stanli", "stanli-dense", "numpyro")
LONG_RUN = "stanli-long"  # gives the reference moments where posteriordb has no draws
WITH_STAN_DRAWS = ("hudson_lynx_hare-lotka_volterra",)
WITHOUT_REFERENCE = ("mcycle_splines", "uk_drivers")  # as no peer converges
TOO_WIDE_FOR_DENSE = ("ovarian", "traffic_accident_nyc")  # over 3,000 dimensions

# Pyro's NUTS takes minutes on the others.
PYRO_NUTS_POSTERIORS = ("eight_schools", "kidiq", "sblrc", "arK", "low_dim_gauss_mix")
STEP_POSTERIORS = ("eight_schools", "arK", "low_dim_gauss_mix")
SGLD_CASES = ("logistic_1e4", "logistic_1e6")
SILENT_RUNS = 20  # in each job
HARD_TARGETS = ("funnel", "centred_schools", "cauchy", "wall", "box")
SEVERAL_MODES = ("two_modes_1d", "two_modes_5d", "two_modes_20d")
# Few parameters and costly gradients: half the usual length is enough to be right.
SHORT_RUNS = ("logistic", "gaussian_process")
OVERHEADS = {
    "torch_transition": ("mala", "random-walk"),
    "scaling": ("rows-1x", "rows-10x", "dimensions-1x", "dimensions-10x", "draws-1x", "draws-10x"),
    "export": ("eight_schools", "logistic"),
    "import_time": ("pyro_samplers",),
    "driver_share": ("eight_schools",),
    "flow_proposal": ("banana", "four_modes"),
    "vectorised_chains": ("width-64", "width-512"),
}
_OVERHEAD_MODULES = {"flow_proposal": "flow_runs", "vectorised_chains": "batch_runs"}


@dataclass(frozen=True)
class Job:
    """One measurement. Among the overheads, `sampler` names the quantity and `posterior` a case."""

    suite: str
    sampler: str
    posterior: str
    seed: int
    function: str  # "module:name" in this package, which takes the job and returns its figures
    chains: int = 4
    draws: int = 1000  # and as many warm-up steps
    repeat: bool = True  # whether a second, warm run follows
    limit_s: float = 120.0

    @property
    def key(self) -> tuple[str, str, str, int]:
        return self.suite, self.sampler, self.posterior, self.seed

    @property
    def needs_peers(self) -> bool:
        return self.function.startswith("peers.")

    @property
    def needs_posteriordb(self) -> bool:
        return self.posterior in NAMES or self.posterior in APPLIED

    @property
    def on_one_thread(self) -> bool:
        """If so, its times are processor times."""
        return self.suite == "applied"


def reference_jobs(seed: int) -> Iterator[Job]:
    """Ten posteriors from posteriordb, against stanli, nutpie, NumPyro and Pyro's NUTS."""
    for name in NAMES:
        for kernel in KERNELS + STOCK_KERNELS:
            yield Job("reference", kernel, name, seed, "pyro_runs:race")
        for peer in PEERS:
            library = peer.split("-")[0]
            yield Job("reference", peer, name, seed, f"peers.{library}_runs:race")
        if name.startswith(PYRO_NUTS_POSTERIORS):
            yield Job(
                "reference", PYRO_NUTS, name, seed, "pyro_runs:race", chains=1, **_once(400.0)
            )


def applied_jobs(seed: int) -> Iterator[Job]:
    """Twelve larger posteriors from posteriordb, on one thread, against stanli and NumPyro."""
    for name in APPLIED:
        if name not in WITH_STAN_DRAWS:  # one run serves every seed
            yield Job("applied", LONG_RUN, name, 0, "peers.stanli_runs:race", **_once(7200.0))
        for kernel in APPLIED_KERNELS:
            yield Job("applied", kernel, name, seed, "pyro_runs:race", **_once(900.0))
        for peer in APPLIED_PEERS:
            if peer != "stanli-dense" or not name.startswith(TOO_WIDE_FOR_DENSE):
                function = f"peers.{peer.split('-')[0]}_runs:race"
                yield Job("applied", peer, name, seed, function, **_once(900.0))


def _once(limit_s: float) -> dict[str, Any]:
    return {"repeat": False, "limit_s": limit_s}


def width_jobs(seed: int) -> Iterator[Job]:
    """Large synthetic models, against NumPyro."""
    for name in SIMULATORS:
        draws = 500 if name in SHORT_RUNS else 1000
        # NumPyro goes first because its draws are the reference for ours. It compiles before it
        # samples, so one run gives both its cold and its warm time.
        for sampler, function, repeat in (
            (WIDTH_PEER, "peers.numpyro_runs:race", False),
            ("Langevin", "pyro_runs:race", True),
        ):
            yield Job(
                "width", sampler, name, seed, function, draws=draws, repeat=repeat, limit_s=300.0
            )


def discrete_jobs(seed: int) -> Iterator[Job]:
    """A mixture, a change point and spike-and-slab, against PyMC and NumPyro."""
    for name in DATA:
        yield Job("discrete", "Gibbs", name, seed, "pyro_runs:race")
        # The peers evaluate the whole mixture for each point, so a full run takes them minutes.
        chains, draws = (2, 100) if name == "assignments" else (4, 1000)
        for peer in DISCRETE_PEERS:
            function = f"peers.{peer}_runs:race"
            yield Job("discrete", peer, name, seed, function, chains, draws, repeat=False)


def particle_jobs(seed: int) -> Iterator[Job]:
    """Importance sampling, and SMC against BlackJAX and PyMC."""
    yield Job("particles", "importance_sample", "schools", seed, "particle_runs:importance")
    for case in ("regression-2", "regression-10", "regression-50", "counts-10"):
        for sampler in ("smc", "smc-few"):
            yield Job("particles", sampler, case, seed, "particle_runs:tempered")
        for peer in ("blackjax", "pymc"):
            yield Job("particles", f"{peer}-smc", case, seed, f"peers.{peer}_smc:tempered")


def overhead_jobs(seed: int) -> Iterator[Job]:
    """The torch back end, scaling, to_arviz, importing, Pyro's driver, flows, batches."""
    for quantity, cases in OVERHEADS.items():
        for case in cases:
            module = _OVERHEAD_MODULES.get(quantity, "overheads")
            yield Job("overheads", quantity, case, seed, f"{module}:{quantity}")


def step_jobs(seed: int) -> Iterator[Job]:
    """MALA, the random walk and SGLD, per step, against BlackJAX."""
    names = [name for name in NAMES if name.startswith(STEP_POSTERIORS)]
    for name in names:
        yield Job("steps", "pyro_samplers", name, seed, "pyro_runs:steps")
        yield Job("steps", "blackjax", name, seed, "peers.blackjax_runs:steps")
    for name in SGLD_CASES:
        yield Job("steps", "pyro_samplers", name, seed, "minibatch_runs:steps")
        yield Job("steps", "blackjax", name, seed, "peers.blackjax_sgld:steps")


def silent_jobs(seed: int) -> Iterator[Job]:
    """How many default runs are wrong with no warning."""
    exact = product(("Langevin", "MetropolisHastings", "SIR", "NUTS"), (*NAMES, *HARD_TARGETS))
    for kernel, name in (*exact, *product(["Tempered"], SEVERAL_MODES)):
        yield Job("silent", kernel, name, seed, "silent_errors:count", limit_s=900.0)
    for name in (*NAMES, *HARD_TARGETS):
        yield Job("silent", "Langevin-lone", name, seed, "silent_errors:count", chains=1)
    for name in APPLIED:
        if not name.startswith(WITHOUT_REFERENCE):
            yield Job(
                "silent", "Langevin-lone", name, seed, "silent_errors:count", 1, limit_s=3600.0
            )


SUITES = {
    "reference": reference_jobs,
    "applied": applied_jobs,
    "width": width_jobs,
    "discrete": discrete_jobs,
    "particles": particle_jobs,
    "overheads": overhead_jobs,
    "steps": step_jobs,
    "silent": silent_jobs,
}


def select(
    suites: Sequence[str] = (),
    samplers: Sequence[str] = (),
    posteriors: Sequence[str] = (),
    seeds: Sequence[int] = (1,),
) -> list[Job]:
    """The jobs that pass every filter given. The start of a posterior's name is enough."""
    every = (job for seed, jobs in product(seeds, SUITES.values()) for job in jobs(seed))
    return [
        job
        for job in dict.fromkeys(every)
        if (not suites or job.suite in suites)
        and (job.sampler != LONG_RUN or LONG_RUN in samplers)
        and (not samplers or job.sampler in samplers)
        and (not posteriors or job.posterior.startswith(tuple(posteriors)))
    ]
