"""``compare``: its figures, its verdicts, its refusals and its plots."""

import re
from functools import partial

import arviz as az
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
import xarray as xr
from matplotlib import pyplot
from pyro.infer import HMC, NUTS

from pyro_samplers import SIR, Langevin, MetropolisHastings, PlainLangevin, compare
from pyro_samplers.comparison.agreement import agreement
from pyro_samplers.proposals import RandomWalk
from tests.running import Y, mean_and_rate, nested_uniforms, normal_mean, standard_normal

quietly = partial(compare, disable_progbar=True)
briefly = partial(quietly, num_samples=20, warmup_steps=20, num_chains=1)


@pytest.fixture(scope="module")
def default():
    pyro.set_rng_seed(0)
    return quietly(mean_and_rate, y=Y, num_samples=200, warmup_steps=50)


def test_default_kernels_agree_with_nuts(default):
    frame = default.to_dataframe()
    assert list(frame.index) == ["MetropolisHastings", "Langevin", "SIR", "NUTS", "NUTS (ours)"]
    assert default.reference == "NUTS"
    assert frame["agrees"].notna().all() and frame["agrees"].all()
    assert (frame[["seconds", "ess_per_evaluation", "acceptance"]] > 0).all(axis=None)
    np.testing.assert_allclose(frame["ess_per_second"] * frame["seconds"], frame["ess"])


@pytest.mark.parametrize("label", ["SIR", "NUTS"])
def test_figures_are_those_of_arviz(default, label):
    row = default.to_dataframe().loc[label]
    # In float32, rounding decides whether the two middle draws tie when they are folded.
    draws = xr.Dataset(default.to_arviz(label)["posterior"].data_vars).astype(float)
    summary = az.summary(draws, round_to="none")
    assert row["ess"] == pytest.approx(summary["ess_bulk"].min())
    assert row["r_hat"] == pytest.approx(summary["r_hat"].max())


def test_table_in_a_terminal_and_a_notebook(default):
    lines = repr(default).splitlines()
    assert "ESS/eval" in lines[0] and lines[4].endswith("reference")
    assert len({len(line) for line in lines[:5]}) == 1
    assert default._repr_html_().count("<tr>") == 6


def test_evaluations_leave_out_warm_up():
    fixed = {"step_size": 0.3, "num_steps": 3, "adapt_step_size": False}
    kernels = [partial(HMC, **fixed), partial(MetropolisHastings, thinning=3)]
    frame = briefly(standard_normal, kernels=kernels, num_chains=2).to_dataframe()
    np.testing.assert_allclose(frame["ess"] / frame["ess_per_evaluation"], 2 * 20 * 3)


def test_biased_and_stuck_kernels_do_not_agree():
    kernels = {
        "biased": PlainLangevin(standard_normal, step_size=0.5, thinning=4),
        "exact": Langevin,
        "stuck": partial(MetropolisHastings, proposal=RandomWalk(1e9), thinning=1),
    }
    result = quietly(standard_normal, kernels=kernels, num_samples=2000)
    frame = result.to_dataframe()
    assert result.reference == "exact"
    assert not frame["agrees"]["biased"] and "differs from exact" in frame["note"]["biased"]
    assert not frame["agrees"].fillna(False)["stuck"] and "never moved" in frame["note"]["stuck"]


def test_agreement_allows_heavy_tails_and_rare_values_and_sees_a_shift():
    random = np.random.default_rng(0)

    def draws(shift=0.0):
        rare = random.random((2, 1000)) < 0.001
        return {"x": random.standard_cauchy((2, 1000)) + shift, "rare": rare, "one": 1.0 + 0 * rare}

    assert all(agreement(draws(), draws()).agrees for _ in range(10))
    shifted = agreement(draws(0.7), draws())
    assert (shifted.agrees, shifted.element) == (False, "x")


def test_kernel_that_cannot_take_the_model_gets_a_row():
    def simulator():
        x = pyro.sample("x", dist.Normal(0.0, 1.0))
        pyro.factor("fit", torch.as_tensor(-np.square(x.numpy())))

    kernels = {"<Langevin>": Langevin, "MH": partial(MetropolisHastings, thinning=1), "NUTS": NUTS}
    result = briefly(simulator, kernels=kernels)
    assert list(result.runs) == ["MH"] and result.reference == "MH"
    assert "gradient is missing" in result.to_dataframe()["note"]["<Langevin>"]
    assert repr(result).count("failed") == 2 and "<Langevin>" not in result._repr_html_()
    with pytest.raises(ValueError, match="no run of 'NUTS'"):
        result.to_arviz("NUTS")


def black_box():
    x, noise = (pyro.sample(name, dist.LogNormal(0.0, 1.0)) for name in ("x", "noise"))
    pyro.sample("y", dist.Normal(x.item(), noise), obs=Y[0])


def test_nuts_does_not_crawl_along_half_a_gradient_unless_it_is_the_reference():
    kernels = [partial(NUTS, max_tree_depth=2), partial(MetropolisHastings, thinning=1)]
    result = briefly(black_box, kernels=kernels)
    assert list(result.runs) == [result.reference] == ["MetropolisHastings"]
    assert "gradient is missing or wrong for 'x'." in result.to_dataframe()["note"]["NUTS"]
    assert briefly(black_box, kernels=kernels[:1], reference="NUTS").reference == "NUTS"


def test_a_short_run_of_nuts_leaves_only_its_own_verdict_unsure():
    slow = partial(NUTS, step_size=0.45, max_tree_depth=1, adapt_step_size=False)
    result = quietly(standard_normal, kernels=[slow, SIR, Langevin], num_samples=300, num_chains=1)
    frame = result.to_dataframe()
    assert result.reference == "Langevin" and frame["agrees"]["SIR"]
    assert frame["agrees"].isna()["NUTS"]
    assert re.search(r"its run is too short.*Try num_samples=\d+00", frame["note"]["NUTS"])


def test_nuts_is_not_the_reference_where_it_diverges():
    def walled():
        x = pyro.sample("x", dist.Normal(0.0, 1.0))
        pyro.factor("wall", -1e6 * (x - 1.5).relu())

    kernels = [partial(NUTS, step_size=1.0, adapt_step_size=False), MetropolisHastings]
    result = quietly(walled, kernels=kernels, num_samples=400, warmup_steps=50, num_chains=1)
    assert result.reference == "MetropolisHastings"
    assert "of its transitions diverged" in result.to_dataframe()["note"]["NUTS"]


def observed_pareto():
    scale = pyro.sample("scale", dist.LogNormal(0.0, 1.0))
    pyro.sample("y", dist.Pareto(scale, 2.0), obs=torch.tensor(1.0))


def masked_pareto():
    scale = pyro.sample("scale", dist.LogNormal(0.0, 1.0))
    with pyro.poutine.mask(mask=torch.tensor([True, False])):
        pyro.sample("y", dist.Pareto(scale, 2.0), obs=torch.tensor([1.0, 1e9]))


@pytest.mark.parametrize(
    "model, site", [(nested_uniforms, "'b'"), (observed_pareto, "'y'"), (masked_pareto, "'y'")]
)
def test_nuts_is_not_the_reference_where_it_is_wrong(model, site):
    result = briefly(model, kernels=[partial(NUTS, max_tree_depth=3), SIR])
    row = result.to_dataframe().loc["NUTS"]
    assert result.reference == "SIR" and not row["agrees"]
    assert "Wrong for this model" in row["note"] and site in row["note"]


def test_idle_entries_of_obs_mask_are_not_compared():
    def model():
        with pyro.plate("row", 3):
            pyro.sample("y", dist.Normal(0.0, 1.0), obs=Y, obs_mask=Y > Y[0])

    # Pyro's kernels leave those entries flat, and wander off there.
    hmc = partial(HMC, step_size=0.5, num_steps=3, adapt_step_size=False, adapt_mass_matrix=False)
    result = quietly(model, kernels=[Langevin, hmc], num_samples=200, warmup_steps=20)
    assert result.to_dataframe()["agrees"].fillna(False).all()


def test_one_of_pyros_kernels_that_has_not_converged_gets_a_note():
    crawling = partial(HMC, step_size=1e-3, num_steps=1, adapt_step_size=False)
    frame = briefly(standard_normal, kernels=[crawling], num_chains=2).to_dataframe()
    assert "have not converged" in frame["note"]["HMC"]


def test_ctrl_c_costs_only_the_kernel_that_is_running():
    class Interrupted(NUTS):
        def sample(self, params):
            raise KeyboardInterrupt

    result = briefly(standard_normal, kernels=[Langevin, Interrupted])
    assert list(result.runs) == ["Langevin"] and "Interrupted: Interrupted." in repr(result)


def test_labels_and_a_chosen_reference():
    result = briefly(normal_mean, Y, kernels=[Langevin, Langevin], reference="Langevin 2")
    assert list(result.runs) == ["Langevin", "Langevin 2"] and result.reference == "Langevin 2"


@pytest.mark.parametrize(
    "option", [{"kernels": []}, {"kernels": ["NUTS"]}, {"reference": "HMC"}, {"num_samples": 3}]
)
def test_bad_options(option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} must be"):
        compare(standard_normal, **option)


def test_plots(default):
    marginals = default.plot_marginals()
    assert [(axes.get_title(), len(axes.patches)) for axes in marginals.axes] == [
        ("mu", 5),
        ("rate", 5),
    ]
    traces = default.plot_traces("rate")
    drawn = default.runs["NUTS"].get_samples(group_by_chain=True)["rate"]
    np.testing.assert_array_equal(traces.axes[3].lines[1].get_ydata(), drawn[1])
    correlations = default.plot_autocorrelation(["mu"], max_lag=5).axes[0].lines[-1].get_ydata()
    assert len(correlations) == 6 and correlations[0] == pytest.approx(1)
    bars = [bar.get_width() for bar in default.plot_speed().axes[0].patches]
    np.testing.assert_allclose(bars, default.to_dataframe()["ess_per_second"])
    with pytest.raises(ValueError, match="names must be among 'mu', 'rate'"):
        default.plot_traces("tau")
    pyplot.close("all")


def test_plots_put_numbered_sites_in_order():
    def model():
        for step in (1, 2, 10):
            pyro.sample(f"x_{step}", dist.Normal(0.0, 1.0))

    figure = briefly(model, kernels=[Langevin]).plot_marginals()
    assert [panel.get_title() for panel in figure.axes] == ["x_1", "x_2", "x_10"]
