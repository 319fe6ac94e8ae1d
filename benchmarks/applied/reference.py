"""The reference moments of the applied posteriors."""

import json
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from benchmarks.applied.models import scored
from benchmarks.plan import WITH_STAN_DRAWS
from benchmarks.reference import database
from benchmarks.scoring import Estimate, Reference, summarise

MOMENTS = Path(__file__).with_name("moments.json")  #: of stanli's long runs


def applied_reference(name: str, sites: Iterable[str], file: Path = MOMENTS) -> Reference:
    """From posteriordb's draws, or else from a long run. It is empty if there is neither."""
    if name in WITH_STAN_DRAWS:
        stan = scored({site: x[None] for site, x in database.stan_draws(name).items()})
        return summarise({site: stan[site] for site in sites}, np.size)
    return {
        site: [(Estimate(*row[:3]), Estimate(*row[3:])) for row in rows]
        for site, rows in json.loads(file.read_text()).get(name, {}).items()
    }


def as_lists(reference: Reference) -> dict[str, list[list[float]]]:
    """The form that the file has, with a row of six numbers for each element."""
    return {
        site: [[float(f"{x:.6g}") for x in (*mean, *variance)] for mean, variance in moments]
        for site, moments in reference.items()
    }
