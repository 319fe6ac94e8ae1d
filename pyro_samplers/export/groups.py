"""The groups that need the model: what each holds, given the options of ``to_arviz``."""

import fnmatch
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from ..target.errors import listed
from .assemble import Variable
from .likelihood import by_observation, local_latents, misleading
from .replay import MISSING_LATENT, Replay
from .simulate import from_posterior, from_prior

Group = dict[str, Variable]


def is_names(option: Any) -> bool:
    return isinstance(option, str | list | tuple)


def model_groups(replay: Replay, log_likelihood: Any) -> dict[str, Group]:
    by_site = replay.likelihoods if log_likelihood and not is_names(log_likelihood) else []
    wanted = replay.deterministic + by_site
    if replay.missing and wanted:
        remedy = (
            _remedy(replay) if by_site and {*replay.missing} <= {*local_latents(replay)} else ""
        )
        _warn(
            f"The draws lack the latent site {listed(replay.missing)}, so the export leaves out "
            f"the value or log likelihood of {listed(wanted)}. {MISSING_LATENT}{remedy}"
        )
        wanted = []
    elif by_site and (reasons := "; ".join(misleading(replay))):
        _warn(f"The log likelihood may mislead az.loo: {reasons}.{_remedy(replay)}")
    computed = replay.evaluate(wanted)
    deterministic = {name: computed[name] for name in replay.deterministic if name in computed}
    pointwise = {name: computed[name] for name in by_site if name in computed}
    likelihood = _variables(replay, pointwise, 2, pointwise=True)
    if is_names(log_likelihood):
        names = _named(
            replay, "log_likelihood", log_likelihood, replay.likelihoods + replay.factors
        )
        if missing := [name for name in replay.missing if name not in names]:
            raise ValueError(
                f"log_likelihood needs the draws of {listed(missing)}. {MISSING_LATENT}"
            )
        likelihood = by_observation(replay, names)
    if broken := [
        name for name, terms in likelihood.items() if not np.isfinite(terms.values).all()
    ]:
        _warn(
            f"The log likelihood of {listed(broken)} is not finite at some draws. If float32 "
            "rounds a probability such as 1 - cdf to zero, give the model float64 data."
        )
    return {
        "posterior": _variables(replay, replay.exported_draws() | deterministic, 2),
        "log_likelihood": likelihood,
        "observed_data": _variables(replay, replay.data, 0),
    }


def _remedy(replay: Replay) -> str:
    names = listed(replay.likelihoods + replay.factors + local_latents(replay))
    return (
        " Name the sites that make up the observations, and not the prior: log_likelihood takes "
        f"some of [{names}], or False."
    )


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=4)


def simulated_groups(replay: Replay, asked: Mapping[str, Any], count: int) -> dict[str, Group]:
    def simulated(group: str) -> list[str]:
        if not (option := asked[group]):
            return []
        if not replay.observed:
            raise ValueError(
                f"{group!r} needs an observed site, and the model has none. A pyro.factor cannot "
                "simulate data."
            )
        return (
            _named(replay, group, option, replay.observed) if is_names(option) else replay.observed
        )

    before, after = simulated("prior_predictive"), simulated("posterior_predictive")
    found = {}
    if asked["prior"] or before:
        found["prior"], found["prior_predictive"] = from_prior(replay, before, count)
    if after:
        found["posterior_predictive"] = from_posterior(replay, after)
    return {group: _variables(replay, sites, 2) for group, sites in found.items() if asked[group]}


def _variables(
    replay: Replay, tensors: Mapping[str, Tensor], leading: int, pointwise: bool = False
) -> Group:
    return {
        name: Variable.of(value, replay.plates(name, value.shape[leading:], pointwise))
        for name, value in tensors.items()
    }


def _named(
    replay: Replay, option: str, patterns: str | Sequence[str], among: Sequence[str]
) -> list[str]:
    """The sites ``among`` that match each pattern, or failing those the latents that do."""
    latents = [name for name, site in replay.sites.items() if site.is_latent]
    found = []
    for pattern in [patterns] if isinstance(patterns, str) else map(str, patterns):
        exact = [name for name in (pattern, f"{pattern}_observed") if name in [*among, *latents]]
        matches = exact or fnmatch.filter(among, pattern) or fnmatch.filter(latents, pattern)
        if not matches:
            raise ValueError(f"{option} names {pattern!r}. Choose from {listed(among)}.")
        found += matches
    if not set(found) & set(among):
        raise ValueError(f"{option} must name at least one of {listed(among)}.")
    return list(dict.fromkeys(found))
