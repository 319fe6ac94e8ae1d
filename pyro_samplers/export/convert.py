"""Gathers the groups of an ArviZ object from a finished run."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from .. import options
from ..particles import Particles
from ..target.errors import listed
from ..target.program import Program
from .assemble import Variable, assemble
from .likelihood import by_observation, local_latents, misleading
from .replay import MISSING_LATENT, Replay, preserved_random_state
from .simulate import from_posterior, from_prior

Group = dict[str, Variable]


def to_arviz(
    mcmc: Any,
    *,
    coords: Mapping[str, Any] | None = None,
    dims: Mapping[str, Sequence[str]] | None = None,
    log_likelihood: bool | str | Sequence[str] = True,
    prior: bool = False,
    prior_predictive: bool | str | Sequence[str] = False,
    posterior_predictive: bool | str | Sequence[str] = False,
    num_prior_samples: int = 1000,
) -> Any:
    """Export a finished ``MCMC`` run, of any kernel, to ArviZ.

    Args:
        mcmc: A ``pyro.infer.MCMC`` or ``pyro_samplers.MCMC`` whose ``run`` has been called.
            Or ``Particles``, which are resampled into one chain as long as their ESS.
        coords: Labels for dimensions, such as ``{"school": names}``.
        dims: Names for the dimensions of sites, such as ``{"theta": ["school"]}``. By default a
            dimension takes the name of its plate.
        log_likelihood: Whether to compute each observed site's pointwise log likelihood. Or the
            sites that make up the observations, factors included, by name or by a pattern such as
            ``"y_*"``. They become one variable for ``az.loo``, without masked rows and with any
            named latent summed out.
        prior: Whether to add draws of the latent and deterministic sites from the prior.
        prior_predictive: Whether to add data simulated from those draws.
        posterior_predictive: Whether to add data simulated from each draw of the run. For
            either predictive group, names or patterns choose the sites to simulate, and other
            observed sites keep their data.
        num_prior_samples: The draws in the two prior groups, which have one chain.

    Returns:
        An ``InferenceData`` with ArviZ 0.23 and a ``DataTree`` with 1.x. Its groups are
        ``posterior`` (with deterministic sites), ``sample_stats``, ``log_likelihood`` and
        ``observed_data``, less any that would be empty, and those asked for.
    """
    gather = _from_particles if isinstance(mcmc, Particles) else _from_run
    draws, stats, program, attrs = gather(mcmc)
    num_prior_samples = options.count("num_prior_samples", num_prior_samples)
    asked = {
        "prior": prior,
        "prior_predictive": prior_predictive,
        "posterior_predictive": posterior_predictive,
    }
    if program is None:
        asked["log_likelihood"] = _is_names(log_likelihood)
        if refused := [group for group, option in asked.items() if option]:
            raise ValueError(f"{listed(refused)} needs a model, and this run had a potential_fn.")
        groups = {"posterior": {name: Variable.of(value, {}) for name, value in draws.items()}}
    else:
        with preserved_random_state(next(iter(draws.values())).device):
            replay = Replay(program, draws)
            groups = _model_groups(replay, log_likelihood)
        groups |= _simulated_groups(replay, asked, num_prior_samples)
    groups["sample_stats"] = stats
    return assemble(groups, coords or {}, dims or {}, {"inference_library": "pyro"} | attrs)


_Gathered = tuple[dict[str, Tensor], Group, Program | None, dict[str, Any]]


def _from_run(mcmc: Any) -> _Gathered:
    draws = _draws_of(mcmc)
    stats = _sample_stats(mcmc._diagnostics, *next(iter(draws.values())).shape[:2])
    model = getattr(mcmc.kernel, "model", None)
    program = None if model is None else Program(model, mcmc._args or (), mcmc._kwargs or {})
    return draws, stats, program, {"sampler": type(mcmc.kernel).__name__}


def _from_particles(result: Particles) -> _Gathered:
    draws = {name: value[None] for name, value in result.exported_draws().items()}
    attrs = {name: getattr(result, name) for name in ("log_evidence", "log_evidence_se", "ess")}
    return draws, {}, result.program, {"sampler": result.diagnostics["sampler"]} | attrs


def _draws_of(mcmc: Any) -> dict[str, Tensor]:
    if not hasattr(mcmc, "get_samples"):
        raise TypeError(
            f"to_arviz needs an MCMC object, which keeps its draws, not {type(mcmc).__name__}."
        )
    draws = mcmc.get_samples(group_by_chain=True) if mcmc._samples else {}
    if not draws or 0 in next(iter(draws.values())).shape[:2]:
        raise ValueError("This MCMC object holds no draws. Call mcmc.run(...) before to_arviz.")
    return {name: value.detach() for name, value in draws.items()}


def _is_names(option: Any) -> bool:
    return isinstance(option, str | list | tuple)


def _model_groups(replay: Replay, log_likelihood: Any) -> dict[str, Group]:
    by_site = replay.likelihoods if log_likelihood and not _is_names(log_likelihood) else []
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
    if _is_names(log_likelihood):
        names = replay.named("log_likelihood", log_likelihood, replay.likelihoods + replay.factors)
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


def _simulated_groups(replay: Replay, asked: Mapping[str, Any], count: int) -> dict[str, Group]:
    def simulated(group: str) -> list[str]:
        if not (option := asked[group]):
            return []
        if not replay.observed:
            raise ValueError(
                f"{group!r} needs an observed site, and the model has none. A pyro.factor cannot "
                "simulate data."
            )
        return (
            replay.named(group, option, replay.observed) if _is_names(option) else replay.observed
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


def _sample_stats(diagnostics: Sequence[Any], chains: int, count: int) -> Group:
    """The statistics that every chain has for every draw. An interrupted chain may have more."""
    per_chain = [_chain_stats(report or {}, count) for report in diagnostics[:chains]]
    return {
        name: Variable(np.stack([np.asarray(stats[name])[:count] for stats in per_chain]))
        for name in per_chain[0]
        if all(len(stats.get(name, ())) >= count for stats in per_chain)
    }


def _chain_stats(report: Mapping[str, Any], count: int) -> dict[str, Any]:
    stats = dict(report.get("sample stats", {}))
    if "diverging" in stats:
        stats["diverging"] = np.asarray(stats["diverging"], dtype=bool)
    elif "divergences" in report:
        stats["diverging"] = np.isin(np.arange(count), report["divergences"])
    return stats
