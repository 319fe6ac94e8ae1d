"""``to_arviz``, which gathers the groups of an ArviZ object from a finished run."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from .. import options
from ..options import listed
from ..particles import Particles
from ..target.program import Program
from .assemble import Variable, assemble
from .groups import Group, is_names, log_prior_group, model_groups, simulated_groups
from .replay import Replay, preserved_random_state


def to_arviz(
    mcmc: Any,
    *,
    coords: Mapping[str, Any] | None = None,
    dims: Mapping[str, Sequence[str]] | None = None,
    log_likelihood: bool | str | Sequence[str] = True,
    log_prior: bool | str | Sequence[str] = False,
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
        log_likelihood: Whether to compute the pointwise log likelihood for ``az.loo``, with a
            variable for each outcome and no entry for a masked row. Or the sites that make up
            one variable, factors included, by name or by a pattern such as ``"y_*"``. A latent
            among them is summed out.
        log_prior: Whether to add the log density of each latent site, for ``az.psense_summary``.
            Names or patterns choose the sites, which may include factors.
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
        asked |= {"log_likelihood": is_names(log_likelihood), "log_prior": log_prior}
        if refused := [group for group, option in asked.items() if option]:
            raise ValueError(
                f"{listed(refused)} needs a model, and this run had a potential_fn or was loaded."
            )
        groups = {"posterior": {name: Variable.of(value, {}) for name, value in draws.items()}}
    else:
        with preserved_random_state(next(iter(draws.values())).device):
            replay = Replay(program, draws)
            groups = model_groups(replay, log_likelihood)
            groups["log_prior"] = log_prior_group(replay, log_prior) if log_prior else {}
        groups |= simulated_groups(replay, asked, num_prior_samples)
    groups["sample_stats"] = stats
    return assemble(groups, coords or {}, dims or {}, {"inference_library": "pyro"} | attrs)


_Gathered = tuple[dict[str, Tensor], Group, Program | None, dict[str, Any]]


def _from_run(mcmc: Any) -> _Gathered:
    draws = _draws_of(mcmc)
    stats = _sample_stats(mcmc._diagnostics, *next(iter(draws.values())).shape[:2])
    model = getattr(mcmc.kernel, "model", None)
    program = None if model is None else Program(model, mcmc._args or (), mcmc._kwargs or {})
    sampler = getattr(mcmc, "sampler_name", type(mcmc.kernel).__name__)
    return draws, stats, program, {"sampler": sampler}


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
