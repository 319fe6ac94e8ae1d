"""The summary table and the diagnostics of Pyro's ``MCMC``, in memory linear in the draws."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .convergence import as_columns, of_varying
from .estimator import Estimator

Reports = Sequence[Mapping[str, Any]]  # the kernel's diagnostics of each chain
_CHUNK_CELLS = 2**18


def diagnostics_of(draws: Mapping[str, Tensor], reports: Reports) -> dict[str, Any]:
    """Each site's "n_eff" and "r_hat", and then each figure of the reports by chain."""
    _require(draws, reports)
    found: dict[str, Any] = {}
    for name, value in draws.items():
        dtype = value.dtype if value.is_floating_point() else torch.get_default_dtype()
        rows = of_varying(value, Estimator.bulk_ess, Estimator.r_hat)
        figures = rows.reshape(2, *value.shape[2:])
        n_eff, r_hat = torch.tensor(figures, dtype=dtype, device=value.device)
        found[name] = OrderedDict(n_eff=n_eff, r_hat=r_hat)
    for key in reports[0]:
        found[key] = {f"chain {chain}": report.get(key) for chain, report in enumerate(reports)}
    return found


def summary_lines(draws: Mapping[str, Tensor], reports: Reports, prob: float) -> Iterator[str]:
    """A row for each element, with the narrowest interval that holds ``prob`` of its draws."""
    _require(draws, reports)
    if not 0 < prob <= 1:
        raise ValueError(f"prob must be above 0 and at most 1, not {prob!r}.")
    last = [f"{name}[{','.join(str(n - 1) for n in x.shape[2:])}]" for name, x in draws.items()]
    width = max([10, *map(len, last)])
    ends = [f"{50 * (1 + side * prob):.1f}%" for side in (-1, 1)]
    headings = "mean", "std", "median", *ends, "n_eff", "r_hat"
    yield ""
    yield " " * width + "".join(f" {heading:>9}" for heading in headings)
    for name, value in draws.items():
        convergence = of_varying(value, Estimator.bulk_ess, Estimator.r_hat)
        table = np.concatenate([_described(as_columns(value), prob), convergence]).T
        for index, row in zip(np.ndindex(value.shape[2:]), table.tolist(), strict=True):
            label = f"{name}[{','.join(map(str, index))}]" if index else name
            yield label.rjust(width) + "".join(f" {figure:>9.2f}" for figure in row)
    yield ""
    if "divergences" in reports[0]:
        yield f"Number of divergences: {sum(len(report['divergences']) for report in reports)}"


def _require(draws: Mapping[str, Tensor] | None, reports: Reports) -> None:
    """Raise if there are no draws. A model with no latent site has reports alone."""
    if draws is None or not (draws or reports[0]) or any(0 in x.shape[:2] for x in draws.values()):
        raise RuntimeError("There are no draws yet. Call run first, or extend if it was stopped.")


@np.errstate(all="ignore")
def _described(columns: np.ndarray, prob: float) -> np.ndarray:
    """Rows of the mean, standard deviation, median and the interval's two ends."""
    size = columns.shape[0] * columns.shape[1]
    span, width = min(int(prob * size), size - 1), _CHUNK_CELLS // size + 1
    found = np.empty((5, columns.shape[2]))
    for start in range(0, columns.shape[2], width):
        chunk = slice(start, start + width)
        ordered = np.sort(columns[..., chunk].reshape(size, -1).T.astype(float, order="C"))
        low = (ordered[:, span:] - ordered[:, : size - span]).argmin(1)
        ends = ordered[np.arange(len(ordered)), [low, low + span]]
        std = ordered.std(1) * np.sqrt(np.divide(size, size - 1))
        found[:, chunk] = ordered.mean(1), std, ordered[:, (size - 1) // 2], *ends
    return found
