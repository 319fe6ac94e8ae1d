"""Each warning fires in both drivers, at the user's line, and a healthy run is silent."""

import pyro
import pyro.distributions as dist
import pytest
import torch

from models import eight_schools
from pyro_samplers import MCMC, SIR, Langevin, MetropolisHastings, SamplingWarning
from pyro_samplers.proposals import Prior, RandomWalk
from tests.running import Y, each_driver, each_exact_kernel, mean_and_rate, run, standard_normal


def walk(scale, model=standard_normal, **options):
    return MetropolisHastings(model, proposal=RandomWalk(scale), **options)


def cliff():
    x = pyro.sample("x", dist.Normal(0.0, 1.0))
    pyro.factor("cliff", torch.where(x > 1, -1e6, 0.0))


def far_from_the_prior():
    x = pyro.sample("x", dist.Normal(0.0, 10.0))
    pyro.sample("y", dist.Normal(x, 0.05), obs=torch.tensor(1.0))


@each_driver
@pytest.mark.parametrize(
    "kernel, message",
    [
        (walk(1e9, thinning=1), "never moved at 'x'. Give it"),
        (walk(0.01, thinning=1), "(R-hat is|effective sample size is) .* at 'x'"),
        (walk(0.002), "Thinning reached its cap"),
        (Langevin(cliff), "transitions diverged"),
        (SIR(far_from_the_prior, proposal=Prior()), "weights are degenerate"),
    ],
    ids=["stuck", "slow", "cap", "divergences", "weights"],
)
def test_warning_points_at_the_users_line(driver, kernel, message):
    mcmc = driver(kernel, 500, 300, disable_progbar=True)
    with pytest.warns(SamplingWarning, match=message) as caught:
        mcmc.run()
    assert [warning.filename for warning in caught] == [__file__]


def test_chains_in_different_modes_have_a_high_r_hat():
    def wells(params):
        return 50 * (params["x"].abs() - 3) ** 2

    kernel = MetropolisHastings(potential_fn=wells, proposal=RandomWalk(0.2), thinning=10)
    with pytest.warns(SamplingWarning, match="R-hat is about 1.8. at 'x'.* swapped labels"):
        run(kernel, draws=500, warmup=0, num_chains=2, initial_params={"x": [-3.0, 3.0]})


def test_slow_chains_that_agree_have_a_low_ess():
    with pytest.warns(SamplingWarning, match="effective sample size is about"):
        run(walk(0.5, thinning=1), draws=1500, num_chains=4)


@pytest.mark.filterwarnings("error")
@each_exact_kernel
@each_driver
def test_healthy_runs_are_silent(kernel_class, driver):
    chains = 4 if driver is MCMC else 1
    for model, args in 3 * [(mean_and_rate, [Y]), (eight_schools.model, eight_schools.data())]:
        mcmc = run(
            kernel_class(model), *args, draws=1000, warmup=1000, driver=driver, num_chains=chains
        )
        assert mcmc.num_samples == 1000
