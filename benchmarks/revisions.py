"""Compare the working tree with another revision, in a few minutes.

Each job runs on one and then at once on the other, so both meet the same load on the machine.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks import plan, report, runner
from benchmarks.reference import database
from benchmarks.results import Row
from benchmarks.speeds import Speed, Speeds, speeds


def quick_jobs(seeds: Sequence[int]) -> list[plan.Job]:
    return [
        *plan.select(["reference"], ["Langevin"], (), seeds),
        *plan.select(["reference"], ["MetropolisHastings", "SIR", "NUTS"], ["eight", "arK"], seeds),
        *plan.select(["discrete"], ["Gibbs"], (), seeds),
        *plan.select(["applied"], ["Langevin"], ["seeds", "irt_2pl", "Mth"], seeds),
    ]


def extract(revision: str, folder: Path) -> None:
    """Only the package is taken, so that both sides are measured by today's benchmarks."""
    command = ["git", "archive", revision, "pyro_samplers"]
    archive = subprocess.run(command, cwd=runner.ROOT, stdout=subprocess.PIPE, check=True).stdout
    subprocess.run(["tar", "-x"], cwd=folder, input=archive, check=True)


def comparison(revision: str, before: Sequence[Row], after: Sequence[Row]) -> str:
    columns: dict[str, Speeds] = {"cold": {}, "warm": {}}
    for label, column in columns.items():
        for suite, sampler in dict.fromkeys((row["suite"], row["sampler"]) for row in after):
            old, new = (speeds(rows, suite, sampler, label) for rows in (before, after))
            for name, speed in new.items():
                if name in old and old[name].right:
                    column[f"{sampler} on {name}"] = Speed(
                        speed.value / old[name].value, speed.right
                    )
    tables = [report.by_posterior(f"Speed over that of {revision}", columns, summarise=True)]
    for side, rows in (revision, before), ("the working tree", after):
        amiss = [row for row in rows if "error" in row or report.is_wrong(row)]
        tables.append(
            report.listing(f"Failed or not right in {side}", amiss, "sampler", "posterior")
        )
    return "\n\n".join(filter(None, tables))


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.revisions", description=__doc__)
    add = parser.add_argument
    add("revision", nargs="?", default="HEAD^", help="the default is the parent commit")
    add("--posterior", nargs="+", default=[""], help="names, or their starts")
    add("--seed", nargs="+", type=int, default=[1])
    add("--results", type=Path, default=Path("results"), help="folder with the reference moments")
    options = parser.parse_args(arguments)
    jobs = [j for j in quick_jobs(options.seed) if j.posterior.startswith(tuple(options.posterior))]
    if not jobs:
        parser.error("no job matches that --posterior")

    before, after = [], []
    with tempfile.TemporaryDirectory() as scratch:
        try:
            if any(job.needs_posteriordb for job in jobs):  # the jobs run in other folders
                os.environ["POSTERIORDB"] = str(database.location().parent)
            extract(options.revision, Path(scratch))
        except (FileNotFoundError, subprocess.CalledProcessError) as error:
            parser.error(str(error))
        for number, job in enumerate(jobs, 1):
            print(f"[{number}/{len(jobs)}] {job.sampler} on {job.posterior}", flush=True)
            for rows, tree in (before, Path(scratch)), (after, runner.ROOT):
                rows.append(runner.run(job, sys.executable, options.results, tree))
    print(f"\n{comparison(options.revision, before, after)}")
    return int(any("error" in row for row in after))


if __name__ == "__main__":
    sys.exit(main())
