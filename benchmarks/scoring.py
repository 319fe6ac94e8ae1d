"""Whether draws are right: R-hat, bulk ESS, and the error of every mean and variance."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

import arviz as az
import numpy as np

from benchmarks.reference import database
from benchmarks.reference.database import Arrays

MAX_RHAT, MIN_ESS, MAX_Z = 1.01, 400, 4.5


class Estimate(NamedTuple):
    """A reference's estimate of an expectation: its value, one draw's spread, and the ESS."""

    value: float
    sd: float
    ess: float


Reference = dict[str, list[tuple[Estimate, Estimate]]]  # site -> each element's mean and variance


def parameters(draws: np.ndarray) -> Iterator[np.ndarray]:
    """The (chain, draw) array of each element of a site."""
    yield from np.moveaxis(draws.reshape(*draws.shape[:2], -1), -1, 0)


def mean_ess(x: np.ndarray) -> float:
    return float(az.ess(x, method="mean"))


def summarise(draws: Arrays, ess: Callable[[np.ndarray], float] = mean_ess) -> Reference:
    """Make a reference of some chains."""

    def estimate(values: np.ndarray) -> Estimate:
        return Estimate(values.mean(), values.std(), ess(values))

    return {
        site: [(estimate(x), estimate((x - x.mean()) ** 2)) for x in parameters(chains)]
        for site, chains in draws.items()
    }


@cache
def posteriordb_reference(name: str) -> Reference:
    # Stan's draws are thinned, so each counts in full.
    return summarise({site: x[None] for site, x in database.reference(name).items()}, ess=np.size)


def exact_reference(draws: Arrays, moments: dict[str, tuple[np.ndarray, np.ndarray]]) -> Reference:
    """From each element's exact mean and standard deviation. The draws give only the kurtosis."""
    return {
        site: [
            (Estimate(mean, sd, np.inf), Estimate(sd**2, ((x - mean) ** 2).std(), np.inf))
            for x, mean, sd in zip(parameters(draws[site]), means, sds, strict=True)
        ]
        for site, (means, sds) in moments.items()
    }


def convergence(draws: Arrays) -> dict[str, float]:
    """The smallest bulk ESS and the largest R-hat. A lone chain is compared between its halves."""
    columns = [x for chains in draws.values() for x in parameters(chains)]
    return {
        "ess": float(np.min([az.ess(x) for x in columns])),
        "rhat": float(np.max([az.rhat(x if len(x) > 1 else x.reshape(2, -1)) for x in columns])),
    }


def worst_error(draws: Arrays, reference: Reference) -> float:
    """The largest error of a mean or a variance, in standard errors of the difference."""
    errors = []
    for site, moments in reference.items():
        for x, (mean, variance) in zip(parameters(draws[site]), moments, strict=True):
            for values, truth in ((x, mean), ((x - mean.value) ** 2, variance)):
                standard_error = truth.sd * np.sqrt(1 / mean_ess(values) + 1 / truth.ess)
                errors.append(abs(values.mean() - truth.value) / standard_error)
    return float(np.max(errors))


def score(draws: Arrays, reference: Reference | None) -> dict[str, float]:
    """The figures of one run. With no reference, only convergence is judged."""
    figures = convergence({site: draws[site] for site in reference or draws})
    if reference:
        figures["z"] = worst_error(draws, reference)
    figures["right"] = (
        figures["rhat"] <= MAX_RHAT and figures["ess"] >= MIN_ESS and figures.get("z", 0) <= MAX_Z
    )
    return figures
