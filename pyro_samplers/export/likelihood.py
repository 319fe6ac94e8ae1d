"""The pointwise log likelihood as ``az.loo`` needs it: one entry for each observation."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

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
    kept = torch.cat([_counted(replay, *both) for both in zip(blocks, sums, strict=True)])
    shape, rows = replay.terms[names[0]].shape, sums[0] if len(sums) == 1 else torch.cat(sums, -1)
    keeps_shape = kept.all() or (len(shape) == 1 and kept.any())
    if len(blocks) > 1 or len(kept) != shape.numel() or not keeps_shape:
        return Variable.of(rows[..., kept], {0: "observation"}, is_flattened=True)
    plates = replay.plates(names[0], shape, pointwise=True)
    whole = Variable.of(rows.reshape(replay.leading + shape), plates)
    return whole if kept.all() else replace(whole, kept=kept.numpy(force=True))


def _counted(replay: Replay, block: Sequence[str], rows: Tensor) -> Tensor:
    """Find which rows are observations."""
    masks = [replay.masked(name).flatten() for name in block if not replay.sites[name].is_latent]
    masked = torch.stack(masks).all(0)
    # A mask may depend on a latent, and then hides a row in only some draws.
    return ~(masked & (rows == 0).flatten(0, 1).all(0) if masked.any() else masked)
