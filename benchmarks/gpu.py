"""Many chains of the large logistic regression as one batch, beside NumPyro's vectorised NUTS.

Both work in float32. It is apart from `make bench`, since the full size needs a GPU.
"""

import argparse
import sys
from pathlib import Path

from benchmarks import report, results, runner
from benchmarks.plan import WIDTH_PEER, Job
from benchmarks.speeds import ratios

# NumPyro goes first because its draws are the reference for ours.
RUNS = {WIDTH_PEER: "peers.numpyro_batch:race", "Langevin": "batch_runs:race"}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("--peers", type=Path, default=Path(".venv-peers"), help="with a JAX that sees the device")
    add("--device", default="cuda", choices=["cuda", "cpu"])
    add("--rows", type=int, default=100_000)
    add("--chains", type=int, default=1024)
    add("--draws", type=int, default=200, help="and as many warm-up steps")
    add("--results", type=Path, default=Path("results/gpu"), help="folder for the log")
    options = parser.parse_args()
    options.results.mkdir(parents=True, exist_ok=True)
    case, rows = f"logistic-{options.rows}-{options.device}", []
    for sampler, function in RUNS.items():
        job = Job("gpu", sampler, case, 1, function, options.chains, options.draws, limit_s=3600.0)
        python = options.peers / "bin/python" if job.needs_peers else sys.executable
        rows.append(runner.run(job, python, options.results))
        results.append(options.results, rows[-1])
    print(report.listing(case, rows, "sampler"))
    speeds = {c: ratios(rows, "gpu", "Langevin", [WIDTH_PEER], c) for c in ("cold", "warm")}
    print(report.by_posterior("ESS per second over NumPyro's", speeds))
    return int(any("error" in row for row in rows))


if __name__ == "__main__":
    sys.exit(main())
