"""The pointwise log likelihood as ``az.loo`` needs it: one variable, one entry an observation."""

from collections.abc import Hashable, Iterator, Mapping, Sequence

import torch
from torch import Tensor
from torch.distributions import Bernoulli, Categorical, OneHotCategorical

from ..target.errors import listed
from .assemble import Variable
from .replay import Replay

_INDEPENDENCE_CHECKS = 10


def by_observation(replay: Replay, names: Sequence[str]) -> dict[str, Variable]:
    """Add the sites' terms within each row of their plates, and drop the rows that are masked.

    A latent among ``names`` is summed out: p(y) = sum over z of p(z) p(y | z).
    """
    latents = [name for name in names if replay.sites[name].is_latent]
    blocks = _blocks(replay, names)
    if latents:
        terms = _summed_out(replay, blocks, latents)
    else:
        terms = _added(blocks, replay.evaluate(names))
    columns = []
    for block, values in zip(blocks, terms, strict=True):
        masked = torch.stack(
            [replay.masked(name).flatten() for name in block if name not in latents]
        )
        # A mask may depend on a latent, and then hides a row in only some draws.
        columns.append(values[..., ~(masked.all(0) & (values == 0).flatten(0, 1).all(0))])
    joined = torch.cat(columns, -1)
    label = next(name for name in names if name not in latents)
    shape = replay.terms[label].shape
    if len(blocks) == 1 and joined.shape[-1] == shape.numel():
        plates = replay.plates(label, shape, pointwise=True)
        return {label: Variable.of(joined.reshape(joined.shape[:2] + shape), plates)}
    return {label: Variable.of(joined, {0: "observation"}, is_flattened=True)}


def misleading(replay: Replay) -> Iterator[str]:
    """Why ``az.loo`` should not be given each observed site's terms as they are."""
    if replay.factors:
        yield f"it leaves out the factor {listed(replay.factors)}"
    if masked := [name for name in replay.likelihoods if replay.masked(name).any()]:
        yield f"the masked entries of {listed(masked)} would count as observations"
    if latents := local_latents(replay):
        yield f"it is conditional on each observation's own {listed(latents)}"


def local_latents(replay: Replay) -> list[str]:
    """Those that can be summed out, row by row."""
    rows = {_rows(replay, name) for name in replay.likelihoods + replay.factors}
    return [
        name
        for name, site in replay.sites.items()
        if site.is_latent
        and isinstance(site.core, Bernoulli | Categorical | OneHotCategorical)
        and not site.folded_dims
        and name not in replay.gaps
        and name in replay.terms
        and _rows(replay, name) in rows
    ]


def _rows(replay: Replay, name: str) -> Hashable:
    """Equal for sites whose terms belong to the same observations, entry by entry."""
    shape = replay.terms[name].shape
    plates = replay.plates(name, shape, pointwise=True)
    axes = tuple((plates.get(i, name), n) for i, n in enumerate(shape) if n != 1 or i in plates)
    frames = replay.sites[name].msg["cond_indep_stack"]
    turns = tuple((frame.name, frame.counter) for frame in frames if not frame.vectorized)
    return (turns, axes) if turns or axes else name


def _blocks(replay: Replay, names: Sequence[str]) -> list[list[str]]:
    """The names grouped by their rows, in the model's order."""
    blocks: dict[Hashable, list[str]] = {}
    for name in filter(set(names).__contains__, replay.sites):
        blocks.setdefault(_rows(replay, name), []).append(name)
    return list(blocks.values())


def _added(blocks: Sequence[Sequence[str]], terms: Mapping[str, Tensor]) -> list[Tensor]:
    """Each block's sum, of shape (chain, draw, row)."""
    flat = {name: value.reshape(*value.shape[:2], -1) for name, value in terms.items()}
    return [sum((flat[name] for name in block), torch.tensor(0.0)) for block in blocks]


def _summed_out(
    replay: Replay, blocks: Sequence[Sequence[str]], latents: Sequence[str]
) -> list[Tensor]:
    own = [[name for name in block if name in latents] for block in blocks]
    allowed = local_latents(replay)
    supports = {n: replay.sites[n].fn.enumerate_support() for n in latents if n in allowed}
    if (
        len(supports) < len(latents)
        or len({len(values) for values in supports.values()}) > 1
        or any(len(some) > 1 or some == block for some, block in zip(own, blocks, strict=True))
    ):
        raise ValueError(
            f"log_likelihood cannot sum out {listed(latents)}. Each observation may have one "
            "Bernoulli or categorical latent, in the same plates and with equally many values."
        )
    choices = [
        dict(zip(supports, row, strict=True)) for row in zip(*supports.values(), strict=True)
    ]
    owners = {
        name: some[0] for some, block in zip(own, blocks, strict=True) if some for name in block
    }
    _require_independent_rows(replay, supports, choices, owners)

    totals: list[Tensor] = []
    for held in choices:
        terms = replay.evaluate([name for block in blocks for name in block], held)
        found = _added([*blocks, *own], terms)
        totals = list(map(torch.logaddexp, totals, found)) if totals else found
    # The prior sums to one, unless it is masked or scaled.
    return [joint - prior for joint, prior in zip(totals, totals[len(blocks) :], strict=False)]


def _require_independent_rows(
    replay: Replay,
    supports: Mapping[str, Tensor],
    choices: Sequence[Mapping[str, Tensor]],
    owners: Mapping[str, str],
) -> None:
    """All rows try a value at once, so a term may depend only on the latent of its own row."""
    tried = [replay.terms_given(held) for held in choices]
    for _ in range(_INDEPENDENCE_CHECKS):
        picks = {name: torch.randint(len(choices), replay.terms[name].shape) for name in supports}
        held = {name: _picked(supports[name], pick) for name, pick in picks.items()}
        for name, terms in replay.terms_given(held).items():
            expected = tried[0][name]
            if name in owners:
                pick = picks[owners[name]].reshape(terms.shape)
                expected = _picked(torch.stack([each[name] for each in tried]), pick)
            if not torch.allclose(terms, expected, 1e-4, 1e-5, equal_nan=True):
                raise ValueError(
                    f"log_likelihood cannot sum out {listed(supports)} row by row, because "
                    f"{name!r} depends on it too, or on other rows. If that site is observed, name "
                    "it as well."
                )


def _picked(options: Tensor, pick: Tensor) -> Tensor:
    index = pick.reshape(1, *pick.shape, *[1] * (options.dim() - pick.dim() - 1))
    return options.take_along_dim(index.to(options.device), 0)[0]
