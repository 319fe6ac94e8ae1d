"""What ``compare`` returns: a table, and the runs behind it."""

from __future__ import annotations

import html
import math
import textwrap
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ..export import to_arviz
from ..target import listed
from . import plots
from .agreement import LEAST_ESS, Agreement, agreement
from .entry import Entry
from .plots import Names, rate_text

_COLUMNS: dict[str, tuple[str, Callable[[float], str]]] = {  # name: heading, format
    "seconds": ("seconds", "{:.2f}".format),
    "ess": ("ESS", "{:.0f}".format),
    "ess_per_second": ("ESS/s", rate_text),
    "ess_per_evaluation": ("ESS/eval", rate_text),
    "r_hat": ("R-hat", "{:.3f}".format),
    "acceptance": ("accept", "{:.2f}".format),
    "divergences": ("diverged", "{:.0f}".format),
}
_HEADINGS = ["", *(heading for heading, _ in _COLUMNS.values()), "agrees"]


class Comparison:
    """The result of ``compare``, which prints as a table in a terminal and in a notebook.

    Each plot returns a Matplotlib figure. ``names`` are sites or elements, such as ``"theta"`` or
    ``"theta[0]"``; the default is up to six elements, spread over the sites.

    Attributes:
        runs: The ``MCMC`` object of each kernel that ran, by label.
        reference: The label of the kernel that the others are held to.
    """

    def __init__(self, entries: Mapping[str, Entry], reference: str | None) -> None:
        self.runs = {label: entry.mcmc for label, entry in entries.items() if entry.mcmc}
        self.reference = reference
        self._elements = {label: entries[label].elements for label in self.runs}
        self._rows = {label: self._row(label, entry) for label, entry in entries.items()}

    def to_dataframe(self) -> Any:
        """A pandas row for each kernel. ``agrees`` is missing where it could not be judged."""
        import pandas

        frame = pandas.DataFrame.from_dict(self._rows, orient="index").rename_axis("kernel")
        return frame.astype({"agrees": "boolean", "divergences": "Int64"})

    def to_arviz(self, label: str, **options: Any) -> Any:
        """Export one kernel's run. The options are those of ``to_arviz``."""
        if label not in self.runs:
            raise ValueError(f"There is no run of {label!r}. Those that ran: {listed(self.runs)}.")
        return to_arviz(self.runs[label], **options)

    def plot_marginals(self, names: Names = None) -> Any:
        """Plot the kernels' histograms, overlaid."""
        return plots.marginals(self._elements, names, self.reference)

    def plot_traces(self, names: Names = None) -> Any:
        """Plot every chain, with a column for each kernel."""
        return plots.traces(self._elements, names)

    def plot_autocorrelation(self, names: Names = None, max_lag: int = 30) -> Any:
        """Plot the autocorrelation of the returned draws, averaged over chains."""
        return plots.autocorrelation(self._elements, names, self.reference, max_lag)

    def plot_speed(self) -> Any:
        """Plot the ESS per second and per evaluation."""
        return plots.speed({label: self._rows[label] for label in self.runs}, self.reference)

    def __repr__(self) -> str:
        table = [_HEADINGS, *map(self._cells, self._rows)]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = [
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])])
            for row in table
        ]
        notes = [textwrap.fill(note, 100, subsequent_indent="  ") for note in self._notes()]
        return "\n".join(lines + [""] * bool(notes) + notes)

    def _repr_html_(self) -> str:
        def tagged(tag: str, texts: Any) -> str:
            return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)

        rows = [
            tagged("th", [label]) + tagged("td", self._cells(label)[1:]) for label in self._rows
        ]
        body = "".join(f"<tr>{row}</tr>" for row in rows)
        head = f"<thead><tr>{tagged('th', _HEADINGS)}</tr></thead>"
        page = f"<table>{head}<tbody>{body}</tbody></table>{tagged('p', self._notes())}"
        # A notebook would typeset what stands between two dollar signs.
        return f'<div class="tex2jax_ignore mathjax_ignore">{page}</div>'

    def _row(self, label: str, entry: Entry) -> dict[str, Any]:
        verdict, notes = Agreement(), entry.notes
        if entry.mcmc and self.reference and label != self.reference:
            verdict = agreement(entry.elements, self._elements[self.reference])
            if verdict.agrees is False or not (verdict.agrees or entry.is_wrong):
                notes = [*notes, self._explained(verdict, entry)]
        agrees = label == self.reference or (False if entry.is_wrong else verdict.agrees)
        figures = {name: entry.figures.get(name, math.nan) for name in _COLUMNS}
        return figures | {"agrees": agrees, "z": verdict.z, "note": " ".join(notes)}

    def _explained(self, verdict: Agreement, entry: Entry) -> str:
        if not verdict.element:
            return f"It draws nothing that can be compared with {self.reference}."
        if verdict.agrees is False:
            return (
                f"It differs from {self.reference} by {verdict.z:.1f} standard errors: see "
                f"plot_traces({verdict.element!r})."
            )
        ess = min(verdict.sizes)
        whose = "its" if ess == verdict.sizes[0] else f"{self.reference}'s"
        # Twice what should do, as so small an ESS is itself uncertain.
        needed = 100 * math.ceil(2 * entry.mcmc.num_samples * LEAST_ESS / ess / 100)
        return (
            f"No difference from {self.reference} shows, but {whose} run is too short to tell: a "
            f"mean or spread has an ESS of {int(ess)}, under {LEAST_ESS}. Try num_samples={needed}."
        )

    def _cells(self, label: str) -> list[str]:
        row = self._rows[label]
        verdict = {True: "yes", False: "NO", None: "unsure"}[row["agrees"]]
        if label == self.reference or label not in self.runs:
            verdict = "reference" if label == self.reference else "failed"
        figures = [
            "-" if math.isnan(row[name]) else style(row[name])
            for name, (_, style) in _COLUMNS.items()
        ]
        return [label, *figures, verdict]

    def _notes(self) -> Iterator[str]:
        return (f"{label}: {row['note']}" for label, row in self._rows.items() if row["note"])
