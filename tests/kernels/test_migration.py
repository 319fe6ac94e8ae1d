"""Code that was written for Pyro's NUTS and HMC runs with only the kernel changed."""

import math
import pickle

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import Predictive, config_enumerate
from pyro.infer.mcmc import ArrowheadMassMatrix
from pyro.infer.mcmc.util import initialize_model
from torch.distributions import AffineTransform

from pyro_samplers import MCMC, NUTS, SIR, Langevin, MetropolisHastings
from tests.checks import assert_posterior, assert_probability
from tests.running import draws_of, each_driver, each_exact_kernel, run

T = torch.tensor
COVARIANCE = T([[4.0, 1.8], [1.8, 1.0]])
each_hamiltonian = pytest.mark.parametrize("kernel_class", [Langevin, NUTS])


def gaussian():
    pyro.sample("x", dist.MultivariateNormal(torch.zeros(2), COVARIANCE))
    pyro.sample("a", dist.Normal(0.0, 3.0))


def rate():
    pyro.sample("rate", dist.Gamma(4.0, 2.0))


@each_exact_kernel
def test_arguments_of_nuts_and_hmc(kernel_class):
    jit = {"jit_compile": True, "jit_options": {}, "ignore_jit_warnings": True}
    tree = {"max_tree_depth": 5, "use_multinomial_sampling": False, "trajectory_length": 2.0}
    kernel = kernel_class(rate, max_plate_nesting=1, full_mass=False, transforms={}, **jit, **tree)
    assert_posterior(run(kernel), {"rate": (2.0, 1.0)})
    with pytest.raises(TypeError, match="no option 'jit_compiled'"):
        kernel_class(rate, jit_compiled=True)


def test_langevin_maps_the_length_and_the_depth():
    def steps(**options):
        fixed = {"step_size": 0.01**2 / 2, "adapt_step_size": False, "thinning": 1}
        mcmc = run(Langevin(rate, **fixed, **options), draws=30, warmup=0)
        return mcmc._diagnostics[0]["sample stats"]["n_steps"]

    # The step is shortened by up to 40% and the length varies by 30%.
    assert 21 <= steps(trajectory_length=0.3).min() <= steps(trajectory_length=0.3).max() <= 66
    assert set(steps(max_tree_depth=3)) == {7}


@each_hamiltonian
def test_a_step_size_that_is_not_adapted_needs_no_value(kernel_class):
    kernel = kernel_class(rate, adapt_step_size=False)
    assert_posterior(run(kernel), {"rate": (2.0, 1.0)})
    assert kernel.step_size == {NUTS: 1.0, Langevin: 0.125}[kernel_class]


@pytest.mark.parametrize(
    "transforms, start", [({}, 3.0), ({"rate": AffineTransform(0.0, 10.0)}, 30.0)]
)
def test_transforms_give_the_scale_of_a_models_start(transforms, start):
    kernel = Langevin(rate, transforms=transforms)
    kernel.initial_params = {"rate": T(start)}
    kernel.setup(0)
    assert float(kernel.initial_params["rate"]) == pytest.approx(3.0)
    assert kernel.transforms == {}


@each_driver
@each_hamiltonian
def test_tuning_can_be_read_after_a_run(kernel_class, driver):
    def after_a_run(**options):
        kernel = kernel_class(gaussian, step_size=1e-3, **options)
        mcmc = run(kernel, draws=10, driver=driver)
        assert kernel.step_size == mcmc._diagnostics[0]["step size"] > 0.01
        return pickle.loads(pickle.dumps(kernel)).inverse_mass_matrix

    whole = torch.block_diag(T([[9.0]]), COVARIANCE)
    close = {"rtol": 0.05, "atol": 0.05}  # the gradients of a Gaussian give its covariance exactly
    torch.testing.assert_close(after_a_run(), {("a", "x"): whole.diagonal()}, **close)
    torch.testing.assert_close(after_a_run(full_mass=True), {("a", "x"): whole}, **close)
    blocks = {("x",): COVARIANCE, ("a",): T([9.0])}
    torch.testing.assert_close(after_a_run(full_mass=[("x",)]), blocks, **close)


@each_hamiltonian
def test_an_arrowhead_adapter_holds_the_mass_matrix(kernel_class):
    kernel = kernel_class(gaussian, full_mass=[("x",)])
    kernel.mass_matrix_adapter = ArrowheadMassMatrix()
    run(kernel, draws=10)
    whole, close = torch.block_diag(COVARIANCE, T([[9.0]])), {"rtol": 0.05, "atol": 0.05}
    top, bottom = kernel.mass_matrix_adapter.mass_matrix["x", "a"]
    torch.testing.assert_close((top, bottom), (whole.inverse()[:2], T([1 / 9])), **close)
    torch.testing.assert_close(kernel.inverse_mass_matrix, {("x", "a"): whole}, **close)


@pytest.mark.parametrize("num_steps", [1, "auto"])
def test_langevin_without_full_mass_has_a_diagonal_metric(num_steps):
    kernel = Langevin(gaussian, full_mass=False, num_steps=num_steps)
    assert_posterior(run(kernel), {"x": (0.0, COVARIANCE.diagonal().sqrt())})
    assert kernel._tuning.metric.colour(T([0.0, 1.0, 0.0]).double()).count_nonzero() == 1


def test_a_second_run_starts_from_the_given_step_size():
    kernel, draws = Langevin(rate, step_size=0.01), []
    for _ in range(2):
        pyro.set_rng_seed(0)
        draws.append(run(kernel, draws=10).get_samples()["rate"])
    assert torch.equal(*draws)


def test_a_start_on_a_step_is_no_missing_gradient():
    def model():
        x = pyro.sample("x", dist.Normal(0.0, 1.0))
        pyro.factor("step", torch.where(x >= 0, math.log(3), 0.0))

    mcmc = run(Langevin(model), initial_params={"x": T(0.0)})
    assert_probability(draws_of(mcmc, "x") > 0, 0.75)


def test_a_start_where_probabilities_round_is_no_missing_gradient():
    def model():
        x = pyro.sample("x", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", 2):
            pyro.sample("y", dist.Bernoulli(dist.Normal(0.0, 1.0).cdf(x)), obs=T([0.0, 1.0]))

    mcmc = run(Langevin(model), initial_params={"x": T(8.0)})
    assert_probability(draws_of(mcmc, "x") > 0, 0.5)


def nothing():
    pyro.sample("y", dist.Normal(0.0, 1.0), obs=T(0.5))


@each_driver
@pytest.mark.parametrize("kernel_class", [Langevin, NUTS, MetropolisHastings, SIR])
def test_a_model_with_no_latent_site(kernel_class, driver):
    params, potential_fn, _, _ = initialize_model(nothing)
    for kernel in kernel_class(nothing), kernel_class(potential_fn=potential_fn):
        mcmc = run(kernel, draws=50, warmup=50, driver=driver, initial_params=params)
        assert mcmc.get_samples() == {}
        assert "divergences" in mcmc.diagnostics()
        mcmc.summary()


def labelled():
    means = pyro.sample("means", dist.Normal(T([-3.0, 3.0]), 0.1).to_event(1))
    with pyro.plate("rows", 3):
        z = pyro.sample("z", dist.Categorical(T([0.5, 0.5])))
        pyro.sample("y", dist.Normal(means[z], 0.1))


@each_driver
@pytest.mark.parametrize("mark", [lambda model: model, config_enumerate])
def test_predictive_takes_categorical_draws(driver, mark, tmp_path):
    observed = pyro.poutine.condition(mark(labelled), {"y": T([-3.0, 3.0, 3.0])})
    mcmc = run(Langevin(observed), draws=50, driver=driver)
    assert (Predictive(labelled, mcmc.get_samples())()["y"].sign() == T([-1, 1, 1])).all()
    assert mcmc.get_samples(7)["z"].dtype == torch.int64
    assert mcmc.diagnostics()["z"]["r_hat"].shape == (3,)
    mcmc.summary()
    if driver is MCMC:
        mcmc.save(tmp_path / "run.pt")
        assert MCMC.load(tmp_path / "run.pt").get_samples()["z"].dtype == torch.int64


def test_categorical_draws_of_chains_in_processes(monkeypatch):
    monkeypatch.setattr(torch.multiprocessing, "cpu_count", lambda: 3)
    observed = pyro.poutine.condition(labelled, {"y": T([-3.0, 3.0, 3.0])})
    mcmc = run(Langevin(observed), draws=10, driver=pyro.infer.MCMC, num_chains=2)
    assert mcmc.get_samples()["z"].dtype == torch.int64


def test_a_hook_reads_the_potential_energy():
    gaps = []

    def hook(kernel, params, *_):
        log_density = dist.Gamma(4.0, 2.0).log_prob(params["rate"]) + params["rate"].log()
        gaps.append(float(kernel._potential_energy_last + log_density))

    run(Langevin(rate), draws=10, warmup=10, driver=pyro.infer.MCMC, hook_fn=hook)
    assert gaps == pytest.approx([0.0] * 20, abs=1e-4)
