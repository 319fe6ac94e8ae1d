"""``summary`` and ``diagnostics`` keep Pyro's format, in linear memory."""

import tracemalloc

import arviz as az
import numpy as np
import pyro
import pytest
import torch

from pyro_samplers import MCMC, Langevin
from pyro_samplers.diagnostics.summary import diagnostics_of, summary_lines
from tests.running import Y, mean_and_rate, run


def test_the_table_and_keys_are_pyros(capsys):
    mcmc = run(Langevin(mean_and_rate), Y, draws=300, num_chains=2)
    mcmc._samples["a_longer_matrix"] = torch.randn(2, 300, 2, 11)
    tables = []
    for driver in MCMC, pyro.infer.MCMC:
        driver.summary(mcmc, prob=0.8)
        tables.append(capsys.readouterr().out.splitlines())
    assert tables[0][:2] + tables[0][-2:] == tables[1][:2] + tables[1][-2:]
    assert [row[:-20] for row in tables[0]] == [row[:-20] for row in tables[1]]
    ours, pyros = mcmc.diagnostics(), pyro.infer.MCMC.diagnostics(mcmc)
    assert [(key, list(x)) for key, x in ours.items()] == [(k, list(x)) for k, x in pyros.items()]
    for name, draws in mcmc._samples.items():
        for key, estimator in ("n_eff", az.ess), ("r_hat", az.rhat):
            expected = estimator(az.convert_to_dataset(draws.double().numpy()))["x"].values
            torch.testing.assert_close(ours[name][key], torch.tensor(expected).to(draws))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("count", [1, 2, 3, 4, 9])
def test_odd_draws_are_summarised(count):
    steps = torch.arange(count)[None]
    draws = {"whole": steps, "flag": steps > 1, "fixed": 0.1 + 0 * steps, "inf": 1 / steps}
    draws["empty"] = torch.zeros(1, count, 0)
    rows = {row.split()[0]: row.split()[1:] for row in summary_lines(draws, [{}], 1.0) if row}
    assert float(rows["whole"][0]) == (count - 1) / 2
    assert rows["fixed"][2:] == ["0.10"] * 3 + ["nan"] * 2
    assert diagnostics_of(draws, [{}])["whole"]["n_eff"].isnan() == (count < 4)


@pytest.mark.parametrize("shape", [(2, 100_000), (1, 400, 10_000)])
def test_memory_is_linear(shape):
    draws = {"x": torch.randn(shape)}
    tracemalloc.start()
    lines, found = list(summary_lines(draws, [{}], 0.9)), diagnostics_of(draws, [{}])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30e6
    assert len(lines) == 3 + found["x"]["n_eff"].numel()
    assert np.median(found["x"]["n_eff"]) == pytest.approx(shape[0] * shape[1], rel=0.1)


def test_a_summary_needs_a_run():
    with pytest.raises(RuntimeError, match="Call run first"):
        MCMC(Langevin(mean_and_rate), 10).summary()
