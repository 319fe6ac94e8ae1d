"""The groups that come from running the model forward. They draw from torch's generator."""

from collections.abc import Collection
from functools import partial

from torch import Tensor

from ..particles import ancestral_sample
from ..target.errors import listed
from ..target.program import Program
from .replay import Replay

SIMULATED = ("prior", "prior_predictive", "posterior_predictive")


def simulate(
    program: Program, replay: Replay, groups: Collection[str], prior_count: int
) -> dict[str, dict[str, Tensor]]:
    """Each group's sites, of shape (chain, draw, ...)."""
    if not replay.observed and (empty := [group for group in groups if group != "prior"]):
        raise ValueError(
            f"{listed(empty)} needs an observed site, and the model has none. A pyro.factor cannot "
            "simulate data."
        )
    if replay.missing and "posterior_predictive" in groups:
        raise ValueError(
            f"posterior_predictive needs the draws of {listed(replay.missing)}. "
            "A latent is absent if save_params leaves it out or the kernel sums it out."
        )
    forward = partial(ancestral_sample, partial(program.model, *program.args, **program.kwargs))
    unobserved = [*replay.draws, *replay.missing, *replay.deterministic]
    from_prior = {"prior": unobserved, "prior_predictive": replay.observed}
    from_prior = {group: names for group, names in from_prior.items() if group in groups}
    found = {}
    if from_prior:
        wanted = [name for names in from_prior.values() for name in names]
        drawn = forward(num_samples=prior_count, return_sites=wanted)
        found = {group: {n: drawn[n][None] for n in names} for group, names in from_prior.items()}
    if "posterior_predictive" in groups:
        leading = next(iter(replay.draws.values())).shape[:2]
        given = {name: value.flatten(0, 1) for name, value in replay.draws.items()}
        drawn = forward(given=given, return_sites=replay.observed)
        found["posterior_predictive"] = {n: x.unflatten(0, leading) for n, x in drawn.items()}
    return found
