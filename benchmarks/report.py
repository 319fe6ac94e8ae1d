"""Markdown tables from the logged rows."""

import os
import platform
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.plan import (
    APPLIED_KERNELS,
    APPLIED_PEERS,
    DISCRETE_PEERS,
    KERNELS,
    LONG_RUN,
    OVERHEADS,
    PEERS,
    PYRO_NUTS,
    STOCK_KERNELS,
    WIDTH_PEER,
)
from benchmarks.results import KEY_FIELDS, Row
from benchmarks.scoring import MAX_RHAT, MAX_Z, MIN_ESS
from benchmarks.speeds import Speed, Speeds, combine, ratios, speeds

TERMS = f"""\
Speed is the smallest bulk ESS over wall time, warm-up included: *cold* with compiling, *warm*
without. Over several seeds it is their geometric mean. † marks a result that is not *right*: R-hat
at most {MAX_RHAT}, ESS at least {MIN_ESS}, and every mean and variance within {MAX_Z} standard
errors of the reference (`z`). `-stock` is in `pyro.infer.MCMC`. `{PYRO_NUTS}` runs one chain,
the peers two short ones on `assignments`, and every other sampler four. A ratio is to the fastest
peer that was right. Where none was, there is no ratio, and the posterior stays out of the mean."""


def cell(value: object) -> str:
    if isinstance(value, Speed):
        return cell(value.value) + ("" if value.right else " †")
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.4g}"
    return "" if value is None else str(value).replace("|", "/")


def figures(row: Row) -> Row:
    """What was measured, without what identifies the measurement."""
    hidden = (*KEY_FIELDS, "versions", "date", "job_s", "backend_reason")
    return {name: value for name, value in row.items() if name not in hidden and value is not None}


def is_wrong(row: Row) -> bool:
    return False in (row.get("cold_right"), row.get("warm_right"))


def table(title: str, lines: Sequence[Row]) -> str:
    """A table with a column for each key that occurs, or nothing if there are no lines."""
    if not lines:
        return ""
    header = list(dict.fromkeys(name for line in lines for name in line))
    body = [[cell(line.get(name)) for name in header] for line in lines]
    text = "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *body])
    return f"## {title}\n\n{text}"


def short_name(posterior: str) -> str:
    return posterior.split("-")[0]


def by_posterior(title: str, columns: dict[str, Speeds], *, summarise: bool = False) -> str:
    columns = {name: column for name, column in columns.items() if column}
    posteriors = dict.fromkeys(posterior for column in columns.values() for posterior in column)
    lines: list[Row] = [
        {"posterior": short_name(p)} | {name: column.get(p) for name, column in columns.items()}
        for p in posteriors
    ]
    if lines and summarise:
        for label, reduce in (("**geometric mean**", combine), ("**worst**", min)):
            reduced = {name: reduce(list(column.values())) for name, column in columns.items()}
            lines.append({"posterior": label} | reduced)
    return table(title, lines)


def speed_tables(rows: Sequence[Row]) -> Iterator[str]:
    labels = ("warm", "cold")
    yield by_posterior(
        "Reference posteriors: speed over the best peer's",
        {f"{k}, {c}": ratios(rows, "reference", k, PEERS, c) for c in labels for k in KERNELS},
        summarise=True,
    )
    yield by_posterior(
        f"Reference posteriors in Pyro's driver: cold speed over {PYRO_NUTS}'s",
        {k: ratios(rows, "reference", k, [PYRO_NUTS], "cold") for k in STOCK_KERNELS},
        summarise=True,
    )
    for label in labels:
        samplers = (*KERNELS, *PEERS, *STOCK_KERNELS, PYRO_NUTS)
        columns = {sampler: speeds(rows, "reference", sampler, label) for sampler in samplers}
        yield by_posterior(f"Reference posteriors: {label} ESS per second", columns)
    samplers = (*APPLIED_KERNELS, *APPLIED_PEERS)
    columns = {sampler: speeds(rows, "applied", sampler, "cold") for sampler in samplers}
    yield by_posterior("Applied posteriors: cold ESS per second of processor time", columns)
    yield by_posterior(
        "Applied posteriors: speed over the best peer's",
        {k: ratios(rows, "applied", k, APPLIED_PEERS, "cold") for k in APPLIED_KERNELS},
        summarise=True,
    )
    columns = {}
    for label in labels:
        columns |= {
            f"{s}, {label}": speeds(rows, "width", s, label) for s in ("Langevin", WIDTH_PEER)
        }
        columns[f"ratio, {label}"] = ratios(rows, "width", "Langevin", [WIDTH_PEER], label)
    yield by_posterior("Large models: ESS per second", columns)
    for label in labels:
        columns = {s: speeds(rows, "discrete", s, label) for s in ("Gibbs", *DISCRETE_PEERS)}
        columns["ratio"] = ratios(rows, "discrete", "Gibbs", DISCRETE_PEERS, label)
        yield by_posterior(f"Discrete latents: {label} ESS per second", columns)


def listing(title: str, rows: Sequence[Row], *fields: str) -> str:
    return table(title, [{field: row[field] for field in fields} | figures(row) for row in rows])


def detail_tables(rows: Sequence[Row]) -> Iterator[str]:
    done = [row for row in rows if "error" not in row]
    steps = [row for row in done if row["suite"] == "steps"]
    yield listing("Microseconds per step", steps, "posterior", "sampler")
    silent = [row for row in done if row["suite"] == "silent"]
    yield listing("Runs that were wrong with no warning", silent, "posterior", "sampler")
    particles = [row for row in done if row["suite"] == "particles"]
    importance = [row for row in particles if row["sampler"] == "importance_sample"]
    yield listing("Importance sampling: particles per second", importance, "posterior")
    tempered = [row for row in particles if row not in importance]
    yield listing("SMC: time and error of the log evidence", tempered, "posterior", "sampler")
    for quantity in OVERHEADS:
        cases = [{"case": row["posterior"]} | row for row in done if row["sampler"] == quantity]
        yield listing(f"Overheads: {quantity.replace('_', ' ')}", cases)
    long_runs = [row for row in done if row["sampler"] == LONG_RUN]
    yield listing("Long runs, which are the reference only if right", long_runs, "posterior")
    wrong = [row for row in done if is_wrong(row)]
    yield listing("Runs that were not right", wrong, *KEY_FIELDS[1:])
    yield listing("Jobs that failed", [row for row in rows if "error" in row], *KEY_FIELDS[1:])


def processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


def markdown(rows: Sequence[Row]) -> str:
    versions = {f"{k} {v}" for row in rows for k, v in row.get("versions", {}).items()}
    machine = f"{os.cpu_count()} cores of {processor()}, Python {platform.python_version()}"
    heading = f"# Benchmarks\n\n{', '.join([machine, *sorted(versions)])}.\n\n{TERMS}"
    return "\n\n".join(filter(None, [heading, *speed_tables(rows), *detail_tables(rows)])) + "\n"
