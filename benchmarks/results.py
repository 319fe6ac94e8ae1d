"""The log of measurements: one line of JSON each, of which a job's latest counts."""

import json
from pathlib import Path
from typing import Any

Row = dict[str, Any]
KEY_FIELDS = ("suite", "sampler", "posterior", "seed")
LOG = "bench.jsonl"


def append(folder: Path, row: Row) -> None:
    with open(folder / LOG, "a") as log:
        log.write(json.dumps(row) + "\n")


def load(folder: Path) -> dict[tuple[Any, ...], Row]:
    lines = (folder / LOG).read_text().splitlines() if (folder / LOG).exists() else []
    return {tuple(row[field] for field in KEY_FIELDS): row for row in map(json.loads, lines)}
