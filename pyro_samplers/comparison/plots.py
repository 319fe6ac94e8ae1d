"""The figures of a comparison. Each kernel keeps its colour, and the reference is black."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from pyro.ops import stats

from .. import options
from ..diagnostics.convergence import Elements, varies
from ..target import listed

Runs = Mapping[str, Elements]
Names = Sequence[str] | str | None
_MOST_ELEMENTS, _MOST_COLUMNS, _BINS = 6, 3, 30


def marginals(runs: Runs, names: Names, reference: str | None) -> Any:
    figure, panels = _panels(_chosen(runs, names))
    for element, panel in panels.items():
        series = {label: run[element].ravel() for label, run in runs.items() if element in run}
        edges = _edges(np.concatenate(list(series.values()), dtype=float))
        for label, values in series.items():
            density = np.histogram(values.astype(float), edges)[0] / len(values) / np.diff(edges)
            panel.stairs(density, edges, gid=label, color=_colour(label, runs, reference))
        panel.set_yticks([])
        panel.locator_params(axis="x", integer=bool((edges % 1 == 0.5).all()))
    return _with_legend(figure)


def traces(runs: Runs, names: Names) -> Any:
    chosen = _chosen(runs, names)
    size = 2.4 * len(runs), 0.6 + 1.2 * len(chosen)
    figure, axes = _subplots(len(chosen), len(runs), size, sharex=True, sharey="row")
    for row, element in zip(axes, chosen, strict=True):
        row[0].set_ylabel(element, parse_math=False)
        for panel, run in zip(row, runs.values(), strict=True):
            if element in run:
                panel.plot(run[element].T, linewidth=0.5, alpha=0.7)
            else:
                panel.text(0.5, 0.5, "not drawn", ha="center", transform=panel.transAxes)
    for top, bottom, label in zip(axes[0], axes[-1], runs, strict=True):
        top.set_title(label, fontsize="medium", parse_math=False)
        bottom.set_xlabel("draw")
    return figure


def autocorrelation(runs: Runs, names: Names, reference: str | None, max_lag: int) -> Any:
    lags = options.count("max_lag", max_lag) + 1
    figure, panels = _panels(_chosen(runs, names), sharey=True)
    for element, panel in panels.items():
        panel.axhline(0, color="0.8", linewidth=0.8)
        panel.set_xlabel("lag")
        for label, run in runs.items():
            if element in run:
                chains = torch.from_numpy(run[element].astype(float))
                values = stats.autocorrelation(chains, dim=1).nan_to_num(1).mean(0)[:lags]
                panel.plot(values, gid=label, color=_colour(label, runs, reference))
    return _with_legend(figure)


def speed(rows: Mapping[str, Mapping[str, Any]], reference: str | None) -> Any:
    _require_runs(rows)
    figure, axes = _subplots(1, 2, (8, 0.9 + 0.4 * len(rows)), sharey=True)
    colours = [_colour(label, rows, reference) for label in rows]
    for panel, column in zip(axes[0], ("ess_per_second", "ess_per_evaluation"), strict=True):
        values = np.nan_to_num([row[column] for row in rows.values()])
        bars = panel.barh(range(len(rows)), values, color=colours)
        labels = [rate_text(x) if x else "unknown" for x in values]
        panel.bar_label(bars, labels, padding=3)
        panel.margins(x=0.2)
        panel.set_xlabel(column.replace("_", " ").replace("ess", "ESS"))
    axes[0, 0].set_yticks(range(len(rows)), list(rows), parse_math=False)
    axes[0, 0].invert_yaxis()
    return figure


def rate_text(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"


def _chosen(runs: Runs, names: Names) -> list[str]:
    _require_runs(runs)
    sites: dict[str, list[str]] = {}
    known = {element: values for run in runs.values() for element, values in run.items()}
    known = {element: known[element] for element in sorted(known, key=_by_number)}
    for element in known:
        sites.setdefault(element.rpartition("[")[0] or element, []).append(element)
    if names is None:
        in_turn = filter(None, itertools.chain(*itertools.zip_longest(*sites.values())))
        moving = (e for e in in_turn if any(varies(run[e]) for run in runs.values() if e in run))
        picked = set(itertools.islice(moving, _MOST_ELEMENTS)) or {next(iter(known))}
        return [element for element in known if element in picked]
    names = [names] if isinstance(names, str) else list(names)
    if not names or any(name not in sites and name not in known for name in names):
        raise ValueError(f"names must be among {listed(sites)} or their elements, not {names}.")
    return list(dict.fromkeys(element for name in names for element in sites.get(name, [name])))


def _by_number(label: str) -> list[str | int]:
    """A sort key by which x_2 comes before x_10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", label))]


def _edges(values: np.ndarray) -> np.ndarray:
    """Bins over the bulk, which a heavy tail would squeeze; whole numbers get whole bins."""
    lowest, low, high, highest = np.quantile(values, [0.002, 0.1, 0.9, 0.998])
    if (values == values.round()).all():
        if np.ptp(values) < _BINS:
            lowest, highest = values.min(), values.max()
        width = (highest - lowest) // _BINS + 1
        return np.arange(np.floor(lowest) - 0.5, highest + width, width)
    reach = 1.5 * (high - low) or 1.0
    return np.histogram_bin_edges([max(lowest, low - reach), min(highest, high + reach)], _BINS)


def _colour(label: str, labels: Collection[str], reference: str | None) -> str:
    return "black" if label == reference else f"C{list(labels).index(label)}"


def _panels(titles: list[str], **shared: Any) -> tuple[Any, dict[str, Any]]:
    columns = min(len(titles), _MOST_COLUMNS)
    rows = -(-len(titles) // columns)
    figure, axes = _subplots(rows, columns, (max(2.8 * columns, 6), 0.5 + 2 * rows), **shared)
    for panel, title in itertools.zip_longest(axes.flat, titles):
        panel.set_title(title, fontsize="medium", parse_math=False)
        panel.set_visible(title is not None)
    return figure, dict(zip(titles, axes.flat, strict=False))


def _subplots(rows: int, columns: int, size: tuple[float, float], **shared: Any) -> Any:
    from matplotlib import pyplot  # slow to import

    return pyplot.subplots(
        rows, columns, figsize=size, squeeze=False, layout="constrained", **shared
    )


def _with_legend(figure: Any) -> Any:
    lines: dict[str, Any] = {}
    for panel in figure.axes:
        # Matplotlib's own search would pass over a label that starts with an underscore.
        lines |= {line.get_gid(): line for line in panel.get_children() if line.get_gid()}
    legend = figure.legend(
        lines.values(), [""] * len(lines), loc="outside upper center", ncols=4, frameon=False
    )
    for text, label in zip(legend.get_texts(), lines, strict=True):
        text.set(text=label, parse_math=False)
    return figure


def _require_runs(runs: Collection[str]) -> None:
    if not runs:
        raise ValueError("No kernel ran, so there is nothing to plot. The table gives the reasons.")
