"""Discrete latents summed out of each observation: p(y) = sum over z of p(z) p(y | z)."""

from collections.abc import Hashable, Mapping, Sequence
from functools import reduce

import torch
from torch import Tensor
from torch.distributions import Bernoulli, Categorical, OneHotCategorical

from ..target import FAILED_EVALUATION, listed
from .observations import by_rows, rows_of
from .replay import Replay

_INDEPENDENCE_CHECKS = 10


def with_assignments(replay: Replay, variables: Sequence[list[str]]) -> list[list[str]]:
    """Add to each variable the latents of its rows, if they can be summed out."""
    by_row: dict[Hashable, list[str]] = {}
    for name in replay.sites:
        if _is_assignment(replay, name):
            by_row.setdefault(rows_of(replay, name), []).append(name)
    completed = []
    for names in variables:
        rows = dict.fromkeys(rows_of(replay, name) for name in names)
        latents = [latent for row in rows for latent in by_row.get(row, ())]
        can_sum = latents and not obstacle(replay, names + latents)
        completed.append(names + latents if can_sum else names)
    return completed


def obstacle(replay: Replay, names: Sequence[str]) -> str:
    """Say why the latents among ``names`` cannot be summed out, or nothing if they can."""
    latents, blocks = replay.latents_among(names), by_rows(replay, names)
    own = [replay.latents_among(block) for block in blocks]
    if (
        any(len(some) > 1 or some == block for some, block in zip(own, blocks, strict=True))
        or not all(_is_assignment(replay, name) for name in latents)
        or len({len(values) for values in _supports(replay, latents).values()}) > 1
    ):
        return (
            f"cannot sum out {listed(latents)}. Each observation may have one Bernoulli or "
            "categorical latent, in its plates or outer ones, and with equally many values."
        )
    owners = {n: some[0] for some, block in zip(own, blocks, strict=True) if some for n in block}
    try:
        if latents and (name := _entangled(replay, _supports(replay, latents), owners)):
            return (
                f"cannot sum out {listed(latents)} row by row, because {name!r} depends on it "
                "too, or on other rows. If that site is observed, name it as well."
            )
    except FAILED_EVALUATION as error:
        return f"cannot sum out {listed(latents)}, as the model fails at some values: {error}"
    return ""


def summed_out(replay: Replay, blocks: Sequence[Sequence[str]]) -> list[Tensor]:
    """Add up each block's terms as ``added`` does, with its latent summed out."""
    names = [name for block in blocks for name in block]
    own = [replay.latents_among(block) for block in blocks]
    totals: list[Tensor] = []
    for held in _choices(_supports(replay, replay.latents_among(names))):
        terms = replay.evaluate(names, held)
        found = [added(block, terms) for block in (*blocks, *own)]
        totals = list(map(torch.logaddexp, totals, found)) if totals else found
    # The prior sums to one, unless it is masked or scaled.
    return [joint - prior for joint, prior in zip(totals, totals[len(blocks) :], strict=False)]


def added(block: Sequence[str], terms: Mapping[str, Tensor]) -> Tensor:
    """The sum of the terms of sites with the same rows, of shape (chain, draw, row)."""
    flat = [terms[name][..., None].flatten(2) for name in block]
    return reduce(torch.add, flat) if flat else torch.tensor(0.0)


def _is_assignment(replay: Replay, name: str) -> bool:
    site = replay.sites[name]
    return (
        site.is_latent
        and isinstance(site.core, Bernoulli | Categorical | OneHotCategorical)
        and not site.folded_dims
        and name not in replay.gaps
        and name in replay.terms
    )


def _supports(replay: Replay, latents: Sequence[str]) -> dict[str, Tensor]:
    return {name: replay.sites[name].fn.enumerate_support() for name in latents}


def _choices(supports: Mapping[str, Tensor]) -> list[dict[str, Tensor]]:
    return [dict(zip(supports, row, strict=True)) for row in zip(*supports.values(), strict=True)]


def _entangled(replay: Replay, supports: Mapping[str, Tensor], owners: Mapping[str, str]) -> str:
    """Find a site that depends on another row's latent, so rows cannot try a value at once."""
    tried = [replay.terms_given(held) for held in _choices(supports)]
    for _ in range(_INDEPENDENCE_CHECKS):
        picks = {name: torch.randint(len(tried), replay.terms[name].shape) for name in supports}
        held = {name: _picked(supports[name], pick) for name, pick in picks.items()}
        for name, terms in replay.terms_given(held).items():
            if not all(name in each for each in tried):  # the model branches on a latent
                return name
            expected = tried[0][name]
            if name in owners:
                pick = picks[owners[name]].reshape(terms.shape)
                expected = _picked(torch.stack([each[name] for each in tried]), pick)
            if not torch.allclose(terms, expected, 1e-4, 1e-5, equal_nan=True):
                return name
    return ""


def _picked(options: Tensor, pick: Tensor) -> Tensor:
    index = pick.reshape(1, *pick.shape, *[1] * (options.dim() - pick.dim() - 1))
    return options.take_along_dim(index.to(options.device), 0)[0]
