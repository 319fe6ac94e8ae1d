"""Libraries that build Pyro's NUTS themselves run with our kernels."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.contrib.epidemiology.models import SimpleSIRModel
from pyro.contrib.forecast import ForecastingModel, HMCForecaster, forecaster

from pyro_samplers import MCMC, NUTS, Langevin, with_kernel
from tests.checks import assert_moments


class Level(ForecastingModel):
    def model(self, zero_data, covariates):
        level = pyro.sample("level", dist.Normal(0.0, 1.0).expand([1]).to_event(1))
        self.predict(dist.Normal(0.0, 1.0), zero_data + level)


def test_the_forecaster():
    data, made = torch.tensor([[1.0], [2.0], [3.0]]), []

    class Noted(NUTS):
        def setup(self, *args):
            raise AssertionError("Only Pyro's driver calls this.")

        def transition(self, plan):
            made.append(self.max_tree_depth)
            return super().transition(plan)

    fitted = with_kernel(HMCForecaster, Noted, max_tree_depth=6)(Level(), data, torch.zeros(3, 0))
    assert made == [6]
    assert_moments(fitted._samples["level"][None], 1.5, 0.5)
    assert fitted(data, torch.zeros(5, 0), 10).shape == (10, 2, 1)
    assert (forecaster.NUTS, forecaster.MCMC) == (pyro.infer.NUTS, pyro.infer.MCMC)


@pytest.mark.filterwarnings("ignore")
def test_a_compartmental_model():
    torch.set_default_dtype(torch.float64)
    model = SimpleSIRModel(100, 7.0, torch.tensor([0.0, 1, 1, 2, 3, 2]))
    mcmc = with_kernel(model.fit_mcmc)(num_samples=20, num_chains=2, disable_progbar=True)
    assert isinstance(mcmc, MCMC)
    assert isinstance(mcmc.kernel, Langevin)
    assert model.predict(forecast=2)["S"].shape == (40, 8)


def test_refusals():
    with pytest.raises(ValueError, match="does not import Pyro's NUTS"):
        with_kernel(print)
    with pytest.raises(ValueError, match="a class of ours"):
        with_kernel(HMCForecaster, pyro.infer.NUTS)
