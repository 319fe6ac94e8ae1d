"""Run the benchmarks, then write tables and a chart from all the results so far.

Jobs that already have a result are skipped, so an interrupted run resumes. The reference, applied,
steps and silent suites read posteriordb from the folder in the environment variable POSTERIORDB.
"""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from benchmarks import chart, plan, report, results, runner
from benchmarks.plan import Job
from benchmarks.reference import database


def parse(arguments: Sequence[str] | None) -> tuple[argparse.Namespace, list[Job]]:
    suites = (f"  {name:<10} {jobs.__doc__}" for name, jobs in plan.SUITES.items())
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="\n".join(["suites:", *suites]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    samplers = list(dict.fromkeys(job.sampler for job in plan.select())) + [plan.LONG_RUN]
    add = parser.add_argument
    add("--peers", type=Path, help="a virtual environment with peers.txt or the bench extra")
    add("--suite", nargs="+", default=[], choices=plan.SUITES)
    add("--sampler", nargs="+", default=[], choices=samplers, metavar="S", help=" ".join(samplers))
    add("--posterior", nargs="+", default=[], help="names, or their starts")
    add("--seed", nargs="+", type=int, default=[1])
    add("--again", action="store_true", help="measure jobs that already have a result too")
    add("--limit", type=float, help="seconds allowed for each job, in place of its own limit")
    add("--report-only", action="store_true", help="measure nothing")
    add("--results", type=Path, default=Path("results"), help="folder for the log and the report")
    options = parser.parse_args(arguments)

    jobs = plan.select(options.suite, options.sampler, options.posterior, options.seed)
    if not jobs:
        parser.error("no job matches that --suite, --sampler and --posterior")
    if options.peers and not (options.peers / "bin/python").exists():
        parser.error(
            f"--peers {options.peers} is not a virtual environment; `make bench` makes one"
        )
    return options, [replace(job, limit_s=options.limit or job.limit_s) for job in jobs]


def without(jobs: list[Job], skipped: list[Job], reason: str) -> list[Job]:
    if skipped:
        print(f"Skipping {len(skipped)} jobs: {reason}.")
    return [job for job in jobs if job not in skipped]


def runnable(jobs: list[Job], options: argparse.Namespace) -> list[Job]:
    if not options.again:
        done = {key for key, row in results.load(options.results).items() if "error" not in row}
        jobs = without(jobs, [job for job in jobs if job.key in done], "done; --again repeats them")
    if not options.peers:
        jobs = without(jobs, [job for job in jobs if job.needs_peers], "they need --peers")
    try:
        database.location()
    except FileNotFoundError as error:
        jobs = without(jobs, [job for job in jobs if job.needs_posteriordb], str(error))
    return jobs


def main(arguments: Sequence[str] | None = None) -> int:
    options, jobs = parse(arguments)
    jobs = [] if options.report_only else runnable(jobs, options)
    folder = options.results
    folder.mkdir(parents=True, exist_ok=True)
    failed = False
    for number, job in enumerate(jobs, 1):
        python = options.peers / "bin/python" if job.needs_peers else sys.executable
        row = runner.run(job, python, folder)
        results.append(folder, row)
        # That a peer is too slow for a model is a result.
        failed |= "error" in row and not (job.needs_peers and row["job_s"] >= job.limit_s)
        figures = ", ".join(f"{k} {report.cell(v)}" for k, v in report.figures(row).items())
        print(f"[{number}/{len(jobs)}] {job.sampler} on {job.posterior}: {figures}", flush=True)

    if rows := list(results.load(folder).values()):
        (folder / "bench.md").write_text(report.markdown(rows), encoding="utf-8")
        print(f"Tables: {folder / 'bench.md'}")
        if chart.save(rows, folder / "bench.png"):
            print(f"Chart: {folder / 'bench.png'}")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
