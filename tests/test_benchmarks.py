"""The benchmark harness, without the peers or posteriordb."""

import math
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from pyro.infer.mcmc.util import initialize_model
from pyro.ops.integrator import potential_grad

from benchmarks import plan, report, results, revisions, runner, scoring, timing
from benchmarks.__main__ import main
from benchmarks.applied.models import MOST_ELEMENTS_SCORED, scored
from benchmarks.speeds import Speed, ratios
from benchmarks.width import pyro_models
from benchmarks.width.data import SIMULATORS

SMALL_SIZES = {
    "logistic": {"rows": 20, "columns": 3},
    "hierarchical": {"groups": 4, "rows": 20},
    "stochastic_volatility": {"steps": 20},
    "item_response": {"items": 3, "people": 5},
    "gaussian_process": {"points": 10},
    "neural_network": {"rows": 10},
    "python_loop": {"steps": 20},
}


def normal_draws(seed: int, draws: int = 1000) -> np.ndarray:
    return np.random.default_rng(seed).normal(size=(4, draws, 2))


def race_row(sampler: str, posterior: str, speed: float, right: bool = True) -> results.Row:
    row = {"suite": "reference", "sampler": sampler, "posterior": posterior, "seed": 1}
    return row | {"cold_s": 2.0, "cold_ess": 2 * speed, "cold_right": right}


@pytest.mark.parametrize("name", SIMULATORS)
def test_large_models_have_a_finite_density_and_gradient(name: str) -> None:
    model, args = pyro_models.build(name, **SMALL_SIZES[name])
    params, potential, _, _ = initialize_model(model, args)
    gradients, energy = potential_grad(potential, params)
    assert energy.isfinite() and all(g.isfinite().all() for g in gradients.values())


@pytest.mark.parametrize(
    ("draws", "right"),
    [
        pytest.param(normal_draws(1), True, id="exact"),
        pytest.param(normal_draws(1) + [0.0, 0.15], False, id="biased"),
        pytest.param(normal_draws(1) * [1.0, 1.1], False, id="too wide"),
        pytest.param(normal_draws(1, 50).repeat(20, axis=1), False, id="sticky"),
        pytest.param(normal_draws(1) * [1.0, np.nan], False, id="NaN"),
    ],
)
def test_only_right_draws_are_scored_right(draws: np.ndarray, right: bool) -> None:
    reference = scoring.summarise({"x": normal_draws(0, 2500)})
    assert scoring.score({"x": draws}, reference)["right"] is right


def test_a_single_run_counts_as_warm_only_if_compiling_came_first() -> None:
    job = plan.select()[0]

    def timed(repeat: bool, set_up_compiles: bool) -> timing.Figures:
        return timing.cold_and_warm(
            lambda: lambda seed: {"seed": seed},
            replace(job, repeat=repeat),
            set_up_compiles=set_up_compiles,
        )

    assert timed(True, False)["draws"] == {"cold": {"seed": 1}, "warm": {"seed": 2}}
    assert "warm_s" in timed(False, True)
    assert "warm_s" not in timed(False, False)


def test_ratios_are_against_the_fastest_right_peer_on_each_posterior() -> None:
    rows = [
        *(race_row("nutpie", "a", 10), race_row("numpyro-dense", "a", 50)),
        *(race_row("nutpie", "b", 25), race_row("numpyro-dense", "b", 5)),
        *(race_row("SIR", "a", 100), race_row("SIR", "b", 200, right=False)),
        race_row("stanli", "a", 1000, right=False),
        *(race_row("SIR", "no right peer", 1), race_row("stanli", "no right peer", 9, right=False)),
        race_row("SIR", "no peer", 1),
        race_row("SIR", "a", math.nan),
    ]
    assert ratios(rows, "reference", "SIR", plan.PEERS, "cold") == {
        "a": Speed(pytest.approx(2.0), True),
        "b": Speed(pytest.approx(8.0), False),
    }
    assert "| **geometric mean** | 4 † |" in report.markdown(rows)


def test_selection_by_sampler_posterior_and_seed() -> None:
    jobs = plan.select(["reference"], samplers=["SIR"], posteriors=["kidiq"], seeds=[3, 4])
    assert [job.key for job in jobs] == [
        ("reference", "SIR", "kidiq-kidscore_momiq", seed) for seed in (3, 4)
    ]
    assert len({job.key for job in plan.select()}) == len(plan.select())


def test_the_help_describes_every_suite(capsys: pytest.CaptureFixture[str]) -> None:
    with pytest.raises(SystemExit):
        main(["--help"])
    text = capsys.readouterr().out
    assert all(f"\n  {job.suite} " in text for job in plan.select())


def test_a_job_that_fails_or_overruns_gives_an_error_row(tmp_path: Path) -> None:
    job = plan.select()[0]
    missing = runner.run(replace(job, function="absent:race"), sys.executable, tmp_path)
    assert "absent" in missing["error"]
    slow = runner.run(replace(job, limit_s=0.01), sys.executable, tmp_path)
    assert "limit" in slow["error"]


def test_a_run_resumes_retries_failures_and_reports(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    measured = []

    def measure(job: plan.Job, python: str, tree: None) -> timing.Figures:
        measured.append(job.posterior)
        if len(measured) == 1:
            return {"error": "interrupted"}
        return {"cold_s": 2.0, "draws": {"cold": {"x": normal_draws(0)}}}

    monkeypatch.setattr(runner, "measure", measure)
    arguments = ["--results", str(tmp_path), "--posterior", "hierarchical", "python_loop"]
    assert main(arguments) == 1
    assert main(arguments) == 0
    assert measured == ["hierarchical", "python_loop", "hierarchical"]
    assert all(row["cold_right"] for row in results.load(tmp_path).values())
    assert "python_loop" in (tmp_path / "bench.md").read_text(encoding="utf-8")
    assert (tmp_path / "bench.png").exists()


def test_missing_posteriordb_is_explained_and_skipped(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch, capsys: pytest.CaptureFixture[str]
) -> None:
    monkeypatch.delenv("POSTERIORDB", raising=False)
    assert main(["--results", str(tmp_path), "--suite", "reference"]) == 0
    assert "set POSTERIORDB" in capsys.readouterr().out
    assert not results.load(tmp_path)


@pytest.mark.parametrize(
    ("repeats", "is_judged"), [(1, True), (20, False)], ids=["right", "sticky"]
)
def test_a_long_run_is_the_reference_only_if_it_converged(
    repeats: int, is_judged: bool, tmp_path: Path
) -> None:
    jobs = plan.select(["applied"], [plan.LONG_RUN, "NUTS"], ["rats"], seeds=[1, 2])
    assert [job.sampler for job in jobs] == [plan.LONG_RUN, "NUTS", "NUTS"]
    runner.score(jobs[0], {"x": normal_draws(0, 1000 // repeats).repeat(repeats, 1)}, tmp_path)
    biased = runner.score(jobs[1], {"x": normal_draws(1) + 0.3}, tmp_path)
    assert ("z" in biased, biased["right"]) == (is_judged, not is_judged)


def test_a_cold_run_finds_no_code_in_the_cache(monkeypatch: pytest.MonkeyPatch) -> None:
    def look(command: list[str], env: dict[str, str], **_: object) -> None:
        found.extend(file.suffixes[0] for file in Path(env[runner.CODE_CACHE]).iterdir())
        raise runner.subprocess.TimeoutExpired(command, 0)

    found: list[str] = []
    runner.self_test_passes(sys.executable, None)
    monkeypatch.setattr(runner.subprocess, "run", look)
    runner.measure(plan.select(["reference"], ["Langevin"])[0], sys.executable)
    assert found == [".check"]


def test_wide_sites_are_thinned_and_fixed_elements_dropped() -> None:
    found = scored({"z": np.ones((4, 9, 500, 2)), "L_Omega": np.ones((4, 9, 2, 2))})
    assert found["z"].shape == (4, 9, MOST_ELEMENTS_SCORED) and found["L_Omega"].shape == (4, 9, 2)


def test_a_job_imports_the_package_of_the_tree_that_it_is_given(tmp_path: Path) -> None:
    (tmp_path / "pyro_samplers.py").write_text("raise ImportError('the other revision')")
    job = plan.select(["discrete"], ["Gibbs"])[0]
    assert "the other revision" in runner.run(job, sys.executable, tmp_path, tmp_path)["error"]


def test_two_revisions_are_compared_job_by_job() -> None:
    before = [race_row("SIR", "a", 10), race_row("SIR", "b", 10), race_row("SIR", "c", 9, False)]
    after = [race_row("SIR", "a", 20), race_row("SIR", "b", 80, False), race_row("SIR", "c", 1)]
    text = revisions.comparison("v1", before, after)
    assert "| SIR on a | 2 |" in text and "| **geometric mean** | 4 † |" in text
    assert "SIR on c" not in text and "| SIR | b |" in text.partition("the working tree")[2]
