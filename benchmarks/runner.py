"""Measure a job in a fresh process, then score its draws in this one, off the clock."""

import json
import os
import pickle
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict
from functools import cache
from pathlib import Path

from benchmarks import scoring
from benchmarks.applied.models import scored
from benchmarks.applied.reference import MOMENTS, applied_reference, as_lists
from benchmarks.discrete.pyro_models import judged
from benchmarks.plan import LONG_RUN, WIDTH_PEER, Job
from benchmarks.reference.database import Arrays
from benchmarks.results import KEY_FIELDS, Row
from benchmarks.timing import Figures
from benchmarks.width.data import UNIDENTIFIED_SITES

ROOT = Path(__file__).parent.parent
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
CODE_CACHE = "PYRO_SAMPLERS_CACHE"
FIRST_USE = (
    "import torch; from pyro_samplers.compiler import compile_function;"
    "compile_function(torch.neg, (torch.ones(1),))"
)


@cache
def self_test_passes(python: Path | str, tree: Path | None) -> dict[str, bytes]:
    """The files that say that the compiler has passed its self-test, which it takes only once."""
    with tempfile.TemporaryDirectory() as scratch:
        environment = os.environ | {CODE_CACHE: scratch}
        subprocess.run([python, "-c", FIRST_USE], cwd=tree, env=environment, capture_output=True)
        return {file.name: file.read_bytes() for file in Path(scratch).glob("*.check.compiled")}


def measure(job: Job, python: Path | str, tree: Path | None = None) -> Figures:
    """The worker's figures, or an `error`. It runs in `tree`, so imports that folder's package."""
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "figures.pickle")
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")])),
            "PYTENSOR_FLAGS": f"base_compiledir={scratch}",  # so that a cold run is cold
            "TORCHINDUCTOR_CACHE_DIR": scratch,
            CODE_CACHE: scratch,
        }
        for name, content in {} if job.needs_peers else self_test_passes(python, tree).items():
            Path(scratch, name).touch(0o600)
            Path(scratch, name).write_bytes(content)
        environment |= ONE_THREAD if job.on_one_thread else {}
        command = [str(python), "-m", "benchmarks.worker", json.dumps(asdict(job)), str(output)]
        try:
            done = subprocess.run(
                command,
                cwd=tree,
                env=environment,
                capture_output=True,
                text=True,
                timeout=job.limit_s,
            )
        except subprocess.TimeoutExpired:
            return {"error": f"over the limit of {job.limit_s:g} s"}
        if done.returncode:
            print(done.stderr[-3000:], file=sys.stderr)
            last_line = done.stderr.strip().rpartition("\n")[2]
            return {"error": f"exit status {done.returncode}: {last_line}"}
        return pickle.loads(output.read_bytes())


def score(job: Job, draws: Arrays, folder: Path) -> dict[str, float]:
    """Score against Stan's draws, an exact answer or, on a large model, the latest NumPyro run."""
    if job.suite == "reference":
        return scoring.score(draws, scoring.posteriordb_reference(job.posterior))
    if job.suite == "applied":
        return score_applied(job, scored(draws), folder)
    if job.suite == "discrete":
        draws, moments = judged(job.posterior, draws)
        return scoring.score(draws, scoring.exact_reference(draws, moments))
    draws = {site: x for site, x in draws.items() if site not in UNIDENTIFIED_SITES}
    saved = folder / f"{WIDTH_PEER}-{job.posterior}.pickle"
    if job.sampler == WIDTH_PEER:
        saved.write_bytes(pickle.dumps(scoring.summarise(draws)))
        return scoring.score(draws, None)
    return scoring.score(draws, pickle.loads(saved.read_bytes()) if saved.exists() else None)


def score_applied(job: Job, draws: Arrays, folder: Path) -> dict[str, float]:
    """A long run leaves its moments in the folder, if it converged."""
    saved = folder / MOMENTS.name
    file = saved if saved.exists() else MOMENTS
    if job.sampler != LONG_RUN:
        return scoring.score(draws, applied_reference(job.posterior, draws, file))
    figures = scoring.score(draws, None)
    moments = as_lists(scoring.summarise(draws)) if figures["right"] else {}
    saved.write_text(json.dumps(json.loads(file.read_text()) | {job.posterior: moments}))
    return figures


def run(job: Job, python: Path | str, folder: Path, tree: Path | None = None) -> Row:
    start = time.perf_counter()
    row: Row = dict(zip(KEY_FIELDS, job.key, strict=True)) | measure(job, python, tree)
    runs = row.pop("draws", {})
    for label, draws in runs.items():
        if label == "cold" or draws is not runs["cold"]:  # one run may stand for both
            figures = score(job, draws, folder)
        row |= {f"{label}_{name}": value for name, value in figures.items()}
    return row | {"date": time.strftime("%Y-%m-%d %H:%M"), "job_s": time.perf_counter() - start}
