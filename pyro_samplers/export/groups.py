"""The groups that need the model: what each holds, given the options of ``to_arviz``."""

import fnmatch
import warnings
from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from ..options import listed
from .assemble import Variable
from .assignments import obstacle, with_assignments
from .likelihood import by_observation
from .observations import evident_variables
from .replay import MISSING_LATENT, Replay
from .simulate import from_posterior, from_prior

Group = dict[str, Variable]


def is_names(option: Any) -> bool:
    return isinstance(option, str | list | tuple)


def model_groups(replay: Replay, log_likelihood: Any) -> dict[str, Group]:
    variables, in_doubt = [], []
    if is_names(log_likelihood):
        names = _named(
            replay, "log_likelihood", log_likelihood, replay.likelihoods + replay.factors
        )
        replay = replay.pooled(names)
        variables = [_named_variable(replay, names)]
    elif log_likelihood and replay.likelihoods:
        variables, in_doubt = with_assignments(replay, evident_variables(replay)), replay.factors
    deterministic, variables = _computable(replay, variables)
    plain = [name for names in variables if not replay.latents_among(names) for name in names]
    computed = replay.evaluate(deterministic + plain)
    posterior = replay.exported_draws() | {n: computed[n] for n in deterministic if n in computed}
    likelihood = {names[0]: by_observation(replay, names, computed) for names in variables}
    return {
        "posterior": _variables(replay, posterior, 2),
        "log_likelihood": _vetted(likelihood, in_doubt),
        "observed_data": _variables(replay, replay.data, 0),
    }


def _computable(replay: Replay, variables: list[list[str]]) -> tuple[list[str], list[list[str]]]:
    """The deterministic sites and the variables, less those that need a latent with no draws."""
    if not replay.missing:
        return replay.deterministic, variables
    lost = replay.deterministic
    if not all({*replay.missing} <= {*names} for names in variables):
        lost, variables = lost + replay.likelihoods, []
    if lost:
        _warn(
            f"The draws lack the latent site {listed(replay.missing)}, so the export leaves out "
            f"the value or log likelihood of {listed(lost)}. {MISSING_LATENT}"
        )
    return [], variables


def _vetted(likelihood: Group, in_doubt: Container[str]) -> Group:
    """Drop empty variables from the log likelihood, and warn of doubtful ones.

    A factor ``in_doubt`` is kept only beside another variable, where ``az.loo`` asks which.
    """
    likelihood = {name: terms for name, terms in likelihood.items() if terms.values.size}
    if broken := [name for name in likelihood if not _is_finite(likelihood[name].values)]:
        _warn(
            f"The log likelihood of {listed(broken)} is not finite at some draws. If float32 "
            "rounds a probability such as 1 - cdf to zero, give the model float64 data."
        )
    if factors := [name for name in likelihood if name in in_doubt]:
        _warn(
            f"The factor {listed(factors)} may be likelihood or prior, so az.loo will not choose. "
            "If it holds data, such as censored rows, give to_arviz log_likelihood='*'. If it is "
            "a prior, give log_likelihood the names of the sites that do hold data."
        )
    return likelihood if len(likelihood) > len(factors) else {}


def _is_finite(values: np.ndarray) -> bool:
    """Go by the extremes, which needs no array of the same size."""
    return bool(np.isfinite([values.min(), values.max()]).all())


def _named_variable(replay: Replay, names: Sequence[str]) -> list[str]:
    """Check and order the sites that make up a variable of the log likelihood.

    The latents come last, since the first site gives the variable its name.
    """
    if missing := [name for name in replay.missing if name not in names]:
        raise ValueError(f"log_likelihood needs the draws of {listed(missing)}. {MISSING_LATENT}")
    if reason := obstacle(replay, names):
        raise ValueError(f"log_likelihood {reason}")
    return sorted(names, key=lambda name: replay.sites[name].is_latent)


def log_prior_group(replay: Replay, option: Any) -> Group:
    """The log density of each latent given its parents, or of the latents and factors named."""
    if replay.missing:
        raise ValueError(f"log_prior needs the draws of {listed(replay.missing)}. {MISSING_LATENT}")
    names = [*replay.priors]
    if is_names(option):
        names = _named(replay, "log_prior", option, names + replay.factors)
    sites = {name: replay.priors.get(name, name) for name in names}
    terms = replay.evaluate([*sites.values()])
    return {
        name: Variable.of(terms[site], replay.plates(site, terms[site].shape[2:], pointwise=True))
        for name, site in sites.items()
    }


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=5)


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


def _variables(replay: Replay, tensors: Mapping[str, Tensor], leading: int) -> Group:
    return {
        name: Variable.of(value, replay.plates(name, value.shape[leading:]))
        for name, value in tensors.items()
    }


def _named(
    replay: Replay, option: str, patterns: str | Sequence[str], among: Sequence[str]
) -> list[str]:
    """The sites ``among`` that match each pattern, or failing those the latents that do."""
    latents = replay.latents_among(replay.sites)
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
