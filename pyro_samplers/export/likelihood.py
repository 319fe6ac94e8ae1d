"""The pointwise log likelihood as ``az.loo`` needs it: one entry for each observation."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from .assemble import Variable
from .assignments import added, summed_out
from .observations import by_rows
from .replay import Replay


def by_observation(replay: Replay, names: Sequence[str], terms: Mapping[str, Tensor]) -> Variable:
    """Add the sites' ``terms`` within each row of their plates, and drop the rows that are masked.

    If there are latents among ``names``, they are summed out and ``terms`` is not used.
    """
    blocks = by_rows(replay, names)
    if replay.latents_among(names):
        sums = summed_out(replay, blocks)
    else:
        sums = [added(block, terms) for block in blocks]
    columns = [_unmasked(replay, block, rows) for block, rows in zip(blocks, sums, strict=True)]
    shape = replay.terms[names[0]].shape
    if len(columns) == 1 and columns[0].shape[-1] == shape.numel():
        plates = replay.plates(names[0], shape, pointwise=True)
        return Variable.of(columns[0].reshape(replay.leading + shape), plates)
    return Variable.of(torch.cat(columns, -1), {0: "observation"}, is_flattened=True)


def _unmasked(replay: Replay, block: Sequence[str], rows: Tensor) -> Tensor:
    masks = [replay.masked(name).flatten() for name in block if not replay.sites[name].is_latent]
    masked = torch.stack(masks).all(0)
    # A mask may depend on a latent, and then hides a row in only some draws.
    return rows[..., ~(masked & (rows == 0).flatten(0, 1).all(0))] if masked.any() else rows
