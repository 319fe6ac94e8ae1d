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
from .replay import Replay, preserved_random_state
from .simulate import SIMULATED, simulate


def to_arviz(
    mcmc: Any,
    *,
    coords: Mapping[str, Any] | None = None,
    dims: Mapping[str, Sequence[str]] | None = None,
    log_likelihood: bool = True,
    prior: bool = False,
    prior_predictive: bool = False,
    posterior_predictive: bool = False,
    num_prior_samples: int = 1000,
) -> Any:
    """Export a finished ``MCMC`` run, of any kernel, to ArviZ.

    Args:
        mcmc: A ``pyro.infer.MCMC`` or ``pyro_samplers.MCMC`` whose ``run`` has been called.
            Or ``Particles``, which are resampled into one chain as long as their ESS.
        coords: Labels for dimensions, such as ``{"school": names}``.
        dims: Names for the dimensions of sites, such as ``{"theta": ["school"]}``. By default a
            dimension takes the name of its plate.
        log_likelihood: Whether to compute the pointwise log likelihood, which ``az.loo`` needs.
            It holds one number for each draw and observation.
        prior: Whether to add draws of the latent and deterministic sites from the prior.
        prior_predictive: Whether to add data simulated from those draws.
        posterior_predictive: Whether to add data simulated from each draw of the run.
        num_prior_samples: The draws in the two prior groups, which have one chain.

    Returns:
        An ``InferenceData`` with ArviZ 0.23 and a ``DataTree`` with 1.x. Its groups are
        ``posterior`` (with deterministic sites), ``sample_stats``, ``log_likelihood`` and
        ``observed_data``, less any that would be empty, and those asked for.
    """
    gather = _from_particles if isinstance(mcmc, Particles) else _from_run
    draws, stats, program, attrs = gather(mcmc)
    groups = {
        "posterior": {name: Variable(_array(value)) for name, value in draws.items()},
        "sample_stats": stats,
    }
    num_prior_samples = options.count("num_prior_samples", num_prior_samples)
    flags = prior, prior_predictive, posterior_predictive
    asked = [group for group, flag in zip(SIMULATED, flags, strict=True) if flag]
    if program is None and asked:
        raise ValueError(f"{listed(asked)} needs a model, and this run had a potential_fn.")
    if program is not None:
        with preserved_random_state(next(iter(draws.values())).device):
            replay = Replay(program, draws)
            groups |= _model_groups(replay, log_likelihood)
        for group, sites in simulate(program, replay, asked, num_prior_samples).items():
            groups[group] = _variables(replay, sites, 2)
    return assemble(groups, coords or {}, dims or {}, {"inference_library": "pyro"} | attrs)


_Gathered = tuple[dict[str, Tensor], dict[str, Variable], Program | None, dict[str, Any]]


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


def _model_groups(replay: Replay, log_likelihood: bool) -> dict[str, dict[str, Variable]]:
    wanted = replay.deterministic + (replay.likelihoods if log_likelihood else [])
    if replay.missing and wanted:
        warnings.warn(
            f"The draws lack the latent site {listed(replay.missing)}, so {listed(wanted)} cannot "
            "be evaluated and the export has no deterministic sites or log likelihood. A latent is "
            "absent if save_params leaves it out or the kernel sums it out.",
            stacklevel=3,
        )
        wanted = []
    computed = replay.evaluate(wanted)
    posterior = replay.exported_draws() | {
        name: computed[name] for name in replay.deterministic if name in computed
    }

    pointwise = {name: computed[name] for name in replay.likelihoods if name in computed}
    return {
        "posterior": _variables(replay, posterior, 2),
        "log_likelihood": {
            name: Variable(_array(value), replay.plates(name, value.shape[2:], pointwise=True))
            for name, value in pointwise.items()
        },
        "observed_data": _variables(replay, replay.data, 0),
    }


def _variables(replay: Replay, tensors: Mapping[str, Tensor], leading: int) -> dict[str, Variable]:
    return {
        name: Variable(_array(value), replay.plates(name, value.shape[leading:]))
        for name, value in tensors.items()
    }


def _sample_stats(diagnostics: Sequence[Any], chains: int, count: int) -> dict[str, Variable]:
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


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().numpy()
