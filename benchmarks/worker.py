"""The fresh process in which one job is measured: ``python -m benchmarks.worker JOB OUTPUT``."""

import json
import pickle
import pkgutil
import sys
from importlib import metadata
from pathlib import Path

from benchmarks.plan import Job

DISTRIBUTIONS = {"pyro": "pyro-ppl", "pyro_samplers": "pyro-samplers"} | {
    name: name
    for name in ("torch", "llvmlite", "jax", "numpyro", "blackjax", "pymc", "nutpie", "stanli")
}


def main(job_json: str, output: str) -> None:
    job = Job(**json.loads(job_json))
    figures = pkgutil.resolve_name(f"benchmarks.{job.function}")(job)
    used = [name for module, name in DISTRIBUTIONS.items() if module in sys.modules]
    figures["versions"] = {name: metadata.version(name) for name in used}
    Path(output).write_bytes(pickle.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
