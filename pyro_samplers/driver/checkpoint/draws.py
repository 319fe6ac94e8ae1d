"""A chain's draws in a checkpoint: as the user gets them, and with what makes them exact again."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...chains.history import History
from ...kernels.report import history_report
from ...target import Layout
from ...target.dtypes import DrawDtypes
from ..chains import Chains
from . import file


def draws_record(chains: Chains, chain: int, dtypes: DrawDtypes) -> dict[str, Any]:
    """A chain's draws and the bits that rounding drops, as more draws may call for float64."""
    values = chains.kept[chain, : chains.counts[chain]]
    draws = dtypes.split(values)
    dropped = values.view(np.int64) - _joined(draws).view(np.int64)
    record: dict[str, Any] = {"draws": draws}
    if dropped.any():
        halved = dropped.astype(np.int32)
        record["dropped_bits"] = torch.from_numpy(halved if (halved == dropped).all() else dropped)
    if transformed := chains.transformed(values):
        record["transformed"] = transformed
    return record


def values_from(record: Mapping[str, Any]) -> np.ndarray:
    bits = _joined(record["draws"]).view(np.int64)
    return (bits + np.asarray(record.get("dropped_bits", 0))).view(np.float64)


def _joined(draws: Mapping[str, Tensor]) -> np.ndarray:
    return torch.cat(
        [draws[name][..., None].flatten(1).double() for name in sorted(draws)], 1
    ).numpy()


class Results(NamedTuple):
    """What ``MCMC.load`` reads of a file."""

    sampler_name: str
    warmup_steps: int
    samples: dict[str, Tensor]  #: by chain and draw
    reports: list[dict[str, Any]]


def results(path: Path) -> Results:
    """Read the chains that have drawn, each as long as the shortest."""
    stored = file.read(path)
    chains, settings = list(filter(None, stored["chains"])), stored["identity"]["settings"]
    if not chains:
        raise file.CheckpointError(f"{path} holds no draws yet, as its chains were in warm-up.")
    count = min(record["history"]["count"] for record in chains)
    draws = [record["draws"] | record.get("transformed", {}) for record in chains]
    samples = {name: torch.stack([each[name][:count] for each in draws]) for name in draws[0]}
    reports = []
    for record in chains:
        layout = Layout({"": record["state"]["position"].shape}, {"": torch.float64})
        figures = {
            "transitions per draw": record["thinning"],
            "back end": stored["probes"]["backend"],
        }
        history = History.from_record(record["history"], layout)
        reports.append(history_report(history, count, figures | record.get("figures", {})))
    return Results(settings["kernel"], settings["warmup_steps"], samples, reports)
