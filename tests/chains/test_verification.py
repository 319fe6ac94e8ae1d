"""Planted miscompilations never reach the user, and sound code is not given up."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch

from pyro_samplers import MCMC, Langevin, MetropolisHastings, ModelError, importance_sample, smc
from pyro_samplers.compiler.codegen import emit
from pyro_samplers.compiler.trace.recorder import active_recorder
from pyro_samplers.kernels.sampler import build_sampler
from tests.checks import assert_moments
from tests.running import draws_of, each_driver, run

#: What native code computes in place of a standard normal x, or adds to the log density.
FAULTS = {
    "frozen": lambda x: (torch.tensor(0.3), 0.0),
    "too high on a tenth": lambda x: (x, torch.where(x > 1.28, 0.2, 0.0)),
    "too low on a tenth": lambda x: (x, torch.where(x > 1.28, -40.0, 0.0)),
    "zero on a tenth": lambda x: (x, torch.where(x > 1.28, -math.inf, 0.0)),
    "gradient": lambda x: (x, 0.1 * (x - x.detach())),
}


def miscompiled(fault, rows):
    """x has a posterior close to N(0, 1), beside float32 rows that swell the log density."""
    covariate = torch.randn(rows)
    y = covariate + torch.randn(rows)

    def model():
        x = pyro.sample("x", dist.Normal(0.0, 2.0))
        slope = pyro.sample("slope", dist.Normal(0.0, 2.0))
        x, extra = FAULTS[fault](x) if fault and active_recorder() else (x, 0.0)
        pyro.factor("narrower", extra - 0.375 * x**2)
        with pyro.plate("rows", rows):
            pyro.sample("y", dist.Normal(slope * covariate, 1.0), obs=y)

    return model


@pytest.mark.parametrize("rows", [10, 100_000])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault, rows):
    mcmc = MCMC(Langevin(miscompiled(fault, rows), backend="native"), 500, disable_progbar=True)
    with pytest.raises(ModelError, match="native code gave .* a fault of pyro_samplers"):
        mcmc.run()
    assert not mcmc._samples


@pytest.mark.parametrize("rows", [10, 100_000])
def test_sound_code_passes(rows):
    kernel = Langevin(miscompiled(None, rows))
    run(kernel, draws=500)
    assert kernel.backend == "native"


@each_driver
def test_the_run_is_made_again_through_torch(driver):
    kernel = MetropolisHastings(miscompiled("too low on a tenth", 10), thinning=2)
    mcmc = run(kernel, draws=300, warmup=100, driver=driver)
    assert kernel.backend == "torch" and "a fault of pyro_samplers" in kernel.backend_reason
    assert_moments(draws_of(mcmc, "x"), 0.0, 1.0)
    assert draws_of(mcmc, "x").max() > 1.28


def test_pyros_driver_returns_no_draws_that_fail_after_warm_up():
    kernel = MetropolisHastings(miscompiled("too high on a tenth", 10))
    start = {"x": torch.tensor(0.0), "slope": torch.tensor(1.0)}
    with pytest.raises(RuntimeError, match="The draws are wrong: native code gave"):
        run(kernel, draws=1000, warmup=0, driver=pyro.infer.MCMC, initial_params=start)


def test_an_error_keeps_no_draws_that_fail():
    def hook(kernel, params, stage, step):
        if stage == "Sample" and step == 400:
            raise OSError

    mcmc = MCMC(Langevin(miscompiled("too high on a tenth", 10)), 500, hook_fn=hook)
    with pytest.raises(OSError):
        mcmc.run()
    assert not len(mcmc.get_samples()["x"])


@pytest.mark.parametrize("sampler", [importance_sample, smc])
def test_particles_are_checked_too(sampler):
    with pytest.raises(ModelError, match="a fault of pyro_samplers"):
        sampler(miscompiled("too low on a tenth", 10), backend="native")


def test_a_discrete_value_that_native_code_rules_out_is_found():
    def model():
        k = pyro.sample("k", dist.Categorical(torch.ones(100)))
        if active_recorder():
            pyro.factor("fault", torch.where(k == 42, -math.inf, 0.0))

    with pytest.raises(ModelError, match="native code gave -inf for the log density"):
        run(MetropolisHastings(model, backend="native"), draws=100)


def test_a_fault_at_one_combination_of_discrete_values_is_found():
    def model():
        z = pyro.sample("z", dist.Bernoulli(0.5).expand([12]).to_event(1))
        if active_recorder():
            pyro.factor("fault", torch.where(z[:4].sum() == 4, -math.inf, 0.0))

    for _ in range(5):
        with pytest.raises(ModelError, match="native code gave -inf for the log density"):
            run(MetropolisHastings(model, backend="native"), draws=100)


def test_a_density_too_ill_conditioned_to_repeat_is_not_blamed_on_native_code():
    def chaos(params):
        state = torch.sigmoid(params["x"])
        for _ in range(80):
            state = 3.9 * state - 3.9 * state * state
        return params["x"] ** 2 / 2 + state

    kernel = MetropolisHastings(potential_fn=chaos)
    run(kernel, draws=200, initial_params={"x": torch.tensor(0.3, dtype=torch.float64)})
    assert kernel.backend == "native"


def test_a_run_goes_on_with_its_own_model_after_a_global_has_changed():
    centre = torch.tensor(1.0)
    kernel = Langevin(lambda: pyro.sample("x", dist.Normal(centre, 1.0)))
    mcmc = run(kernel, draws=200)
    centre += 5
    mcmc.extend(1000)
    assert_moments(draws_of(mcmc, "x"), 1.0, 1.0)


def test_a_crash_in_the_compiler_is_not_blamed_on_the_model(monkeypatch):
    def crash(*args):
        raise RuntimeError("LLVM IR parsing error")

    monkeypatch.setattr(emit, "Schedule", crash)
    kernel = Langevin(miscompiled(None, 3))
    assert build_sampler(kernel, (), {}).plan.backend == "torch"
    assert "LLVM IR parsing error'). That is a fault of pyro_samplers" in kernel.backend_reason
