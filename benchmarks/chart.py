"""A chart of ESS per second: a line for each posterior, a mark for each sampler."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from benchmarks.plan import PEERS, PYRO_NUTS, WIDTH_PEER
from benchmarks.report import short_name
from benchmarks.results import Row
from benchmarks.speeds import speeds

STYLES = {  # colour and marker
    "Langevin": ("#0072b2", "o"),
    "MetropolisHastings": ("#e69f00", "o"),
    "SIR": ("#009e73", "o"),
    "NUTS": ("#d55e00", "o"),
    "Gibbs": ("#cc79a7", "o"),
    **{peer: ("0.4", marker) for peer, marker in zip((*PEERS, WIDTH_PEER), "v^s<>D", strict=True)},
    "pymc": ("0.4", "P"),
    PYRO_NUTS: ("0.4", "X"),
}


def save(rows: Sequence[Row], path: Path) -> bool:
    """Write the chart, if there is anything to show."""
    shown = [row for row in rows if row["sampler"] in STYLES and "cold_s" in row]
    shown.sort(key=lambda row: row["suite"])
    lines = list(dict.fromkeys((row["suite"], row["posterior"]) for row in shown))
    if not lines:
        return False
    figure = Figure(figsize=(11, 2 + 0.3 * len(lines)), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for panel, label in zip(panels, ("warm", "cold"), strict=True):
        for sampler, (colour, marker) in STYLES.items():
            for height, (suite, posterior) in enumerate(lines):
                if speed := speeds(shown, suite, sampler, label).get(posterior):
                    fill = colour if speed.right else "none"
                    panel.plot(speed.value, height, marker, color=colour, markerfacecolor=fill)
        panel.set(xscale="log", xlabel=f"{label} ESS per second (hollow: not right)")
        panel.grid(color="0.9")
    panels[0].set_yticks(range(len(lines)), [short_name(posterior) for _, posterior in lines])
    panels[0].invert_yaxis()
    handles = [
        Line2D([], [], color=colour, marker=marker, linestyle="", label=sampler)
        for sampler, (colour, marker) in STYLES.items()
    ]
    figure.legend(handles=handles, loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, dpi=120)
    return True
