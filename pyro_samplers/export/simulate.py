"""The groups that come from running the model forward. They draw from torch's generator."""

from collections.abc import Collection, Sequence
from functools import partial

from pyro import poutine
from torch import Tensor

from ..options import listed
from ..particles.ancestral import simulate
from ..target.program import Program
from .replay import MISSING_LATENT, Replay

Sites = dict[str, Tensor]


def from_prior(replay: Replay, simulated: Sequence[str], count: int) -> tuple[Sites, Sites]:
    """Draw the unobserved sites and those in ``simulated`` from the prior, as one chain."""
    groups = [*replay.draws, *replay.missing, *replay.deterministic], simulated
    wanted = [name for names in groups for name in names]
    program = _simulating(replay, simulated or replay.observed)
    drawn = simulate(program, {}, count, wanted, may_use_other_generators=True)
    prior, predictive = ({name: drawn[name][None] for name in names} for names in groups)
    return prior, predictive


def from_posterior(replay: Replay, simulated: Sequence[str]) -> Sites:
    """Draw the ``simulated`` sites at each posterior draw. A latent among them is drawn afresh."""
    if missing := [name for name in replay.missing if name not in simulated]:
        raise ValueError(
            f"posterior_predictive needs the draws of {listed(missing)}. {MISSING_LATENT} To draw "
            f"it afresh, name it: posterior_predictive=[{listed(replay.observed + missing)}]."
        )
    given = {name: x.flatten(0, 1) for name, x in replay.draws.items() if name not in simulated}
    program, count = _simulating(replay, simulated), replay.leading.numel()
    # A model that could be fitted has the same distributions in every run.
    drawn = simulate(program, given, count, list(simulated), may_use_other_generators=False)
    return {name: value.unflatten(0, replay.leading) for name, value in drawn.items()}


def _simulating(replay: Replay, simulated: Collection[str]) -> Program:
    """The model in which observed sites that are not simulated keep their data."""
    model, args, kwargs, _ = replay.program
    kept = set(replay.observed) - set(simulated)
    hidden = poutine.block(hide_fn=lambda msg: msg["name"] in kept)
    return Program(hidden(partial(model, *args, **kwargs)), (), {})
