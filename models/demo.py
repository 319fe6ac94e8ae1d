"""Run the four kernels and Pyro's NUTS on eight schools, and compare them with the exact answer."""

import argparse
import time
from pathlib import Path
from typing import Any

import arviz as az
import matplotlib.pyplot as plt
import pyro
from pyro.infer import NUTS

from models import eight_schools
from pyro_samplers import MCMC, SIR, Langevin, MetropolisHastings, PlainLangevin, to_arviz

KERNELS = (Langevin, MetropolisHastings, SIR, PlainLangevin, NUTS)
SHOWN = ["mu", "tau"]


def estimates(name: str, moments: list[tuple[Any, Any]]) -> str:
    return f"{name:<20}" + "".join(f"{mean:8.2f} ± {sd:4.2f}" for mean, sd in moments)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m models.demo", description=__doc__)
    parser.add_argument("--chains", type=int, default=4)
    parser.add_argument("--draws", type=int, default=1000, help="and as many warm-up steps")
    parser.add_argument("--plot", type=Path, default=Path("results/eight_schools_trace.png"))
    options = parser.parse_args()

    print(f"Eight schools, {options.chains} chains of {options.draws} draws.")
    print("Pyro's NUTS is slow, so it runs one chain of half as many.")
    print("ESS and R-hat are the worst over all latents; the time includes compiling.\n")
    print(f"{'':<20}{'mu':>15}{'tau':>15}{'ESS':>8}{'R-hat':>8}{'seconds':>9}{'ESS/s':>8}")
    answer = eight_schools.answer()
    print(estimates("exact", [answer[site] for site in SHOWN]))

    for kernel in KERNELS:
        pyro.set_rng_seed(0)
        mcmc = MCMC(
            kernel(eight_schools.model),
            num_samples=options.draws // 2 if kernel is NUTS else options.draws,
            num_chains=1 if kernel is NUTS else options.chains,
            disable_progbar=True,
        )
        start = time.perf_counter()
        mcmc.run(*eight_schools.data())
        seconds = time.perf_counter() - start

        idata = to_arviz(mcmc)
        summary = az.summary(idata, var_names=SHOWN, kind="stats", round_to="none")
        # Unlike ArviZ's, this R-hat is defined for one chain too.
        latents = [mcmc.diagnostics()[site] for site in answer]
        ess = min(latent["n_eff"].min() for latent in latents)
        rhat = max(latent["r_hat"].max() for latent in latents)
        row = estimates(kernel.__name__, [(summary["mean"][s], summary["sd"][s]) for s in SHOWN])
        print(f"{row}{ess:8.0f}{rhat:8.3f}{seconds:9.2f}{ess / seconds:8.0f}", flush=True)
        if kernel is Langevin:
            plotted = idata

    az.plot_trace(plotted, var_names=[*SHOWN, "theta"])
    plt.tight_layout()
    options.plot.parent.mkdir(parents=True, exist_ok=True)
    plt.savefig(options.plot)
    print(f"\nLangevin's trace plot is in {options.plot}")


if __name__ == "__main__":
    main()
