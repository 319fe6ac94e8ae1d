"""The target layer: densities against Pyro and against exact answers, and its refusals."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.distributions import constraints, transforms
from pyro.infer.autoguide import init_to_mean, init_to_median, init_to_sample, init_to_value
from pyro.infer.mcmc.util import initialize_model
from pyro.infer.reparam import HaarReparam, LocScaleReparam
from pyro.nn import PyroModule, PyroSample
from torch import tensor
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from pyro_samplers.target import Layout, ModelError, ModelTarget, PotentialTarget

Y = tensor([1.0, 2.0, 3.0])
KEEP = tensor([True, False, True])


@pytest.fixture(autouse=True)
def fresh_state():
    pyro.set_rng_seed(0)
    pyro.clear_param_store()


@pytest.fixture
def float64():
    previous = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(previous)


def at(*numbers):
    return tensor(numbers, dtype=torch.float64)


def log_density(target, *numbers):
    return target.evaluate(at(*numbers)).log_density.item()


def gradient(target, position):
    position = position.clone().requires_grad_()
    return torch.autograd.grad(target.evaluate(position).log_density, position)[0]


def single(make):
    return ModelTarget(lambda: pyro.sample("x", make()))


def observing(make, data):
    """A standard normal latent, and data observed from ``make(latent)``."""

    def model():
        x = pyro.sample("x", dist.Normal(0.0, 1.0))
        pyro.sample("y", make(x), obs=data)

    return ModelTarget(model)


def hierarchical():
    mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
    tau = pyro.sample("tau", dist.HalfCauchy(5.0))
    with pyro.plate("groups", 3):
        theta = pyro.sample("theta", dist.Normal(mu, tau))
        pyro.sample("y", dist.Normal(theta, 1.0), obs=Y)


def constrained_sites():
    pyro.sample("simplex", dist.Dirichlet(torch.ones(2, 3)).to_event(1))
    pyro.sample("cholesky", dist.LKJCholesky(3, 2.0))
    pyro.sample("correlation", dist.LKJ(3, 2.0))
    pyro.sample("unit", dist.Beta(2.0, 3.0))
    pyro.sample("interval", dist.Uniform(-Y, 4.0).to_event(1))
    pyro.sample("above", dist.Pareto(2.0, 3.0))
    ordered = dist.TransformedDistribution(
        dist.Normal(Y, 1.0).to_event(1), transforms.OrderedTransform()
    )
    pyro.sample("ordered", ordered)


def weighted_sites():
    with poutine.scale(scale=2.5):
        rate = pyro.sample("rate", dist.Gamma(2.0, 1.0))
    pyro.sample("flat", dist.LogNormal(0.0, 1.0).mask(False))
    with pyro.plate("data", 3), poutine.mask(mask=KEEP), poutine.scale(scale=Y):
        pyro.sample("y", dist.Poisson(rate), obs=Y)
        pyro.sample("rows", dist.Normal(rate, Y).mask(~KEEP).to_event(1), obs=Y)
    for index in pyro.plate("loop", 2):
        pyro.factor(f"penalty{index}", -pyro.deterministic(f"square{index}", rate**2))
    with pyro.plate("part", 3, subsample=tensor([0, 2])) as rows:
        pyro.sample("z", dist.Normal(rate, 1.0), obs=Y[rows])


class Regression(PyroModule):
    def __init__(self):
        super().__init__()
        self.linear = PyroModule[torch.nn.Linear](1, 1)
        self.linear.weight = PyroSample(dist.Normal(0.0, 1.0).expand([1, 1]).to_event(2))

    def forward(self):
        scale = pyro.param("noise", tensor(2.0), constraint=constraints.positive)
        pyro.sample("y", dist.Normal(self.linear(Y[:, None])[:, 0], scale).to_event(1), obs=Y)


def mixture():
    weights = pyro.sample("weights", dist.Dirichlet(torch.ones(2)))
    rates = pyro.sample("rates", dist.Gamma(2.0, 1.0).expand([2]).to_event(1))
    with pyro.plate("data", 3):
        mixed = dist.MixtureSameFamily(dist.Categorical(weights), dist.Gamma(rates, 1.0))
        pyro.sample("y", mixed, obs=Y)


@poutine.reparam(config=dict.fromkeys(["positive", "bounded"], HaarReparam()))
def wavelets():
    with pyro.plate("series", 2):
        pyro.sample("positive", dist.LogNormal(Y, 1.0).to_event(1))
        pyro.sample("bounded", dist.Uniform(-Y, Y).to_event(1))


def nested_uniform():
    a = pyro.sample("a", dist.Uniform(0.0, 1.0))
    pyro.sample("b", dist.Uniform(0.0, a))


decentred = poutine.reparam(hierarchical, {"theta": LocScaleReparam(0.0)})
MODELS = {
    "hierarchical": hierarchical,
    "constrained": constrained_sites,
    "weighted": weighted_sites,
    "reparam": decentred,
    "wavelets": wavelets,
    "condition": poutine.condition(hierarchical, {"tau": tensor(2.0)}),
    "module": Regression(),
    "mixture": mixture,
}


@pytest.mark.parametrize("name", MODELS)
def test_density_gradient_and_values_match_pyro(name):
    target = ModelTarget(MODELS[name])
    _, potential_fn, to_free, _ = initialize_model(MODELS[name])
    position = target.draw_start().requires_grad_()
    free = target.unconstrained.unpack(position)
    expected = -potential_fn(free).double()
    evaluation = target.evaluate(position)
    close = {"rtol": 1e-4, "atol": 1e-4}
    assert {part.dtype for part in evaluation} == {torch.float64}
    assert_close(evaluation.log_density, expected, **close)
    (expected_gradient,) = torch.autograd.grad(expected, position)
    assert_close(gradient(target, position.detach()), expected_gradient, **close)
    values = {site: to_free[site].inv(free[site]) for site in free}
    assert_close(target.constrained.unpack(evaluation.values), values, **close)
    assert_close(target.unconstrain(evaluation.values), position, rtol=1e-3, atol=1e-3)
    assert target.explain(position) == ""
    starts = target.draw_dispersed(5)
    assert starts.shape == (5, target.unconstrained.size) and starts.isfinite().all()


class NoReadsOfTensors(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator is not torch.ops.aten._local_scalar_dense.default
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize("model", [hierarchical, nested_uniform, mixture])
def test_recorded_methods_never_branch_on_values(model):
    target = ModelTarget(model)
    position = target.draw_start()
    with NoReadsOfTensors():
        target.unconstrain(target.evaluate(position).values)
        target.log_prior(target.sample_prior())


def shifted(base):
    return dist.TransformedDistribution(base, transforms.AffineTransform(100.0, -2.0))


def two_uniforms():
    parts = dist.Uniform(tensor([0.0, 0.5]), tensor([1.0, 3.0]))
    return dist.MixtureSameFamily(dist.Categorical(tensor([0.3, 0.7])), parts)


def two_paretos():
    parts = dist.Pareto(tensor([1.0, 2.0]), 3.0)
    return dist.MixtureSameFamily(dist.Categorical(tensor([0.5, 0.5])), parts)


@pytest.mark.parametrize(
    "make, mean",
    [
        (lambda: shifted(dist.Exponential(1.0)), 98.0),
        (lambda: shifted(dist.Beta(2.0, 2.0)), 99.0),
        (two_uniforms, 0.3 * 0.5 + 0.7 * 1.75),
        (two_paretos, 2.25),
        (lambda: dist.VonMises(math.pi, 2.0), 0.0),
        *[
            (lambda shape=shape: dist.GeneralizedPareto(1.0, 1.0, shape), 1 + 1 / (1 - shape))
            for shape in (0.2, -0.25)
            if hasattr(dist, "GeneralizedPareto")  # torch 2.6 has none
        ],
    ],
)
def test_awkward_supports_integrate_to_one(make, mean, float64):
    target = single(make)
    grid = torch.linspace(-15, 15, 20_000)
    result = torch.func.vmap(target.evaluate)(grid[:, None])
    mass = result.log_density.exp() * (grid[1] - grid[0])
    assert mass.sum().item() == pytest.approx(1, abs=2e-3)
    assert (mass @ result.values).item() == pytest.approx(mean, abs=5e-3)
    assert_close(target.unconstrain(target.evaluate(at(0.3)).values), at(0.3))
    assert gradient(target, at(0.3)).isfinite().all()


def test_positive_definite_jacobian(float64):
    target = single(lambda: dist.Wishart(tensor(5.0), torch.eye(3)))
    position = target.draw_start()
    rows, columns = torch.tril_indices(3, 3)
    jacobian = torch.autograd.functional.jacobian(
        lambda point: target.evaluate(point).values.reshape(3, 3)[rows, columns], position
    )
    evaluation = target.evaluate(position)
    assert_close(evaluation.log_jacobian, jacobian.slogdet().logabsdet)
    assert_close(target.unconstrain(evaluation.values), position)
    assert target.unconstrain(-evaluation.values).isnan().all()


def test_support_follows_other_latents():
    target = ModelTarget(nested_uniform)
    evaluation = target.evaluate(at(0.0, 0.0))
    assert_close(evaluation.values, at(0.5, 0.25))
    assert evaluation.log_density.item() == pytest.approx(2 * math.log(0.25))
    assert target.unconstrain(at(0.5, 0.6)).isnan().tolist() == [False, True]
    assert target.log_prior(at(0.5, 0.25)).item() == pytest.approx(math.log(2))
    assert target.log_prior(at(0.5, 0.6)) == -math.inf


def test_values_outside_the_support_never_reach_the_model():
    def model():
        variance = pyro.sample("a", dist.Exponential(1.0))
        pyro.sample("b", dist.MultivariateNormal(torch.zeros(2), variance * torch.eye(2)))

    target = ModelTarget(model)
    assert target.unconstrain(at(-1.0, 0.0, 0.0))[0].isnan()
    assert target.log_prior(at(-1.0, 0.0, 0.0)) == -math.inf
    assert single(lambda: dist.Dirichlet(Y)).unconstrain(at(0.2, 0.2, 0.2)).isnan().all()


def shifted_by(x):
    return dist.TransformedDistribution(dist.Exponential(1.0), transforms.AffineTransform(x, 1.0))


@pytest.mark.parametrize(
    "make, data, inside, outside",
    [
        (lambda x: dist.Pareto(x.exp(), 3.0), Y, -0.1, 0.1),
        (lambda x: dist.Pareto(x.exp() * Y, 3.0).to_event(1), Y, -0.1, 0.1),
        (lambda x: dist.Pareto(torch.where(x > 9, 2.0, 0.5), 3.0), Y, 0.0, 10.0),
        (shifted_by, Y, 0.9, 1.1),
        (lambda x: dist.Bernoulli(x), tensor(1.0), 0.5, 1.5),
        (lambda x: dist.Poisson(x), tensor(0.0), 0.5, -0.5),
        (lambda x: dist.Gamma(x, 1.0), Y, 0.5, -0.5),
        (lambda x: dist.Beta(x, 1.0), Y / 4, 0.5, -0.5),
        (lambda x: dist.Categorical(torch.stack([x, 1 - x])), tensor(0), 0.5, 1.5),
    ],
)
def test_impossible_points_have_zero_density(make, data, inside, outside):
    target = observing(make, data)
    assert math.isfinite(log_density(target, inside))
    assert log_density(target, outside) == -math.inf
    assert "-inf at 'y'" in target.explain(at(outside))


def test_observed_value_may_depend_on_latents():
    def model():
        x = pyro.sample("x", dist.Normal(0.0, 1.0))
        with poutine.mask(mask=tensor([False, True, True])):
            pyro.sample("y", dist.Exponential(1.0), obs=Y - x)

    target = ModelTarget(model)
    assert math.isfinite(log_density(target, 1.5))
    assert log_density(target, 2.5) == -math.inf


def test_masked_nan_data_spoil_neither_density_nor_gradient():
    target = observing(lambda x: dist.Normal(x, 1.0).mask(KEEP), Y.where(KEEP, math.nan))
    assert_close(gradient(target, at(0.0)), at(4.0))


@pytest.mark.parametrize(
    "family, code",
    [
        (lambda x: dist.Weibull(x.exp(), x.exp()), -999.0),
        (lambda x: dist.LogNormal(x, 1.0), 0.0),
        (lambda x: dist.Exponential(x.exp()), math.inf),
        (lambda x: dist.Categorical(logits=x * torch.arange(4)), -1),
    ],
)
def test_any_code_may_mark_masked_data(family, code):
    data = Y.to(tensor(code).dtype)
    masked = observing(lambda x: family(x).mask(KEEP), data.where(KEEP, code))
    dropped = observing(family, data[KEEP])
    assert log_density(masked, 0.3) == pytest.approx(log_density(dropped, 0.3))
    assert_close(gradient(masked, at(0.3)), gradient(dropped, at(0.3)))


def test_masked_nan_covariates_are_explained():
    target = observing(lambda x: dist.Normal(x * Y.where(KEEP, math.nan), 1.0).mask(KEEP), Y)
    assert "respect to 'x' is not finite, because of 'y'" in target.explain(at(0.0))


def test_idle_entries_of_obs_mask_are_standard_normal():
    def model():
        with pyro.plate("data", 3):
            pyro.sample("y", dist.Exponential(1.0), obs=Y.where(KEEP, math.nan), obs_mask=KEEP)

    assert_close(gradient(ModelTarget(model), at(0.5, 0.0, -2.0)), at(-0.5, 0.0, 2.0))


def test_latent_delta_is_not_a_coordinate():
    def model():
        x = pyro.sample("x", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(pyro.sample("twice", dist.Delta(2 * x)), 1.0), obs=Y[0])

    assert_close(gradient(ModelTarget(model), at(0.0)), at(2.0))


def test_factor_may_come_and_go():
    def model():
        if pyro.sample("x", dist.Normal(0.0, 1.0)) < 0:
            pyro.factor("penalty", tensor(-8.0))

    target = ModelTarget(model)
    assert log_density(target, 1.0) - log_density(target, -1.0) == pytest.approx(8)


def test_numpy_likelihood():
    def model():
        x = pyro.sample("x", dist.Normal(0.0, 1.0))
        pyro.factor("y", tensor(-np.square(x.numpy())))

    target = ModelTarget(model)
    assert log_density(target, 0.0) - log_density(target, 1.0) == pytest.approx(1.5)
    assert "gradient is missing" in target.explain(at(0.0))


def test_sites_keep_their_dtypes():
    def model():
        assert pyro.sample("a", dist.Normal(0.0, 1.0)).dtype == torch.float32
        assert pyro.sample("b", dist.HalfNormal(Y.double())).dtype == torch.float64

    target = ModelTarget(model)
    target.unconstrain(target.evaluate(target.draw_start()).values)
    assert target.constrained.dtypes == {"a": torch.float32, "b": torch.float64}


def test_prior_ignores_masks_and_scales():
    target = ModelTarget(weighted_sites)
    flat, rate = values = target.sample_prior()
    expected = dist.LogNormal(0.0, 1.0).log_prob(flat) + dist.Gamma(2.0, 1.0).log_prob(rate)
    assert target.log_prior(values).item() == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize("strategy", [init_to_sample, init_to_median, init_to_mean(), None])
def test_improper_prior(strategy):
    def model():
        pyro.sample("flat", dist.ImproperUniform(constraints.positive, (), ()))

    target = ModelTarget(model, init_strategy=strategy) if strategy else ModelTarget(model)
    assert target.draw_start().isfinite().all() and target.draw_dispersed(4).isfinite().all()
    assert log_density(target, 1.5) == pytest.approx(1.5)
    with pytest.raises(ModelError, match="'flat' is improper"):
        target.sample_prior()


def test_init_to_value_passes_through_reparam():
    values = {"mu": 1.0, "tau": tensor(2.0), "theta": Y}
    target = ModelTarget(decentred, init_strategy=init_to_value(values=values))
    assert_close(target.draw_start(), at(1.0, math.log(2), 0.0, 0.5, 1.0))


def test_reparam_inside_a_plate_keeps_the_plate_shape():
    def model():
        with pyro.plate("groups", 3), poutine.reparam(config={"x": LocScaleReparam(0.0)}):
            pyro.factor("pull", -(pyro.sample("x", dist.Normal(1.0, 3.0)) ** 2))

    assert ModelTarget(model, init_strategy=init_to_median).draw_start().shape == (3,)


def test_bad_init_values_name_the_site():
    target = ModelTarget(hierarchical, init_strategy=init_to_value(values={"tau": tensor(-1.0)}))
    assert "'tau' is not finite or is outside its support" in target.explain(target.draw_start())
    with pytest.raises(ModelError, match=r"'tau' a value of shape \(3,\)"):
        ModelTarget(hierarchical, init_strategy=init_to_value(values={"tau": Y}))


def test_dispersed_starts_reach_a_distant_prior():
    starts = single(lambda: dist.Normal(1000.0, 1.0)).draw_dispersed(6)
    assert (starts[::2].abs() < 2).all() and (starts[1::2] > 900).all()


def test_failed_cholesky_is_retried_at_set_up_and_raised_later():
    def make(x):
        return dist.MultivariateNormal(torch.zeros(3), (x - 1) * torch.eye(3))

    target = observing(make, Y)
    with pytest.raises(torch.linalg.LinAlgError):
        target.evaluate(at(0.0))
    assert "factorisation failed" in target.explain(at(0.0))
    with pytest.raises(ModelError, match="factorisation"):
        observing(lambda x: make(-x.abs()), Y)


def test_set_up_takes_three_runs_and_starts_take_none():
    runs = []
    target = ModelTarget(lambda: runs.append(hierarchical()))
    target.draw_start(), target.draw_dispersed(8)
    assert len(runs) == 3


def test_outer_handlers_are_hidden_and_global_state_is_restored():
    target = ModelTarget(hierarchical)
    position = target.draw_start()
    expected = target.evaluate(position)
    with pyro.validation_enabled(True), poutine.trace() as tracer, pyro.plate("groups", 7):
        with poutine.scale(scale=3.0):
            assert_close(target.evaluate(position), expected)
        assert pyro.sample("after", dist.Normal(0.0, 1.0)).shape == (7,)
        with pytest.raises(ValueError):
            dist.Normal(0.0, -1.0)
    assert "mu" not in tracer.trace


def test_threads_share_a_target():
    target = ModelTarget(hierarchical)
    positions = target.draw_dispersed(100)
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(target.evaluate, positions)), [*map(target.evaluate, positions)])


def subsampled():
    with pyro.plate("rows", 10, subsample_size=2):
        pyro.sample("x", dist.Normal(0.0, 1.0))


def repeated():
    for _ in range(2):
        pyro.sample("x", dist.Normal(0.0, 1.0))


@pytest.mark.parametrize(
    "build, message",
    [
        (lambda: ModelTarget(subsampled), "'rows' subsamples"),
        (lambda: ModelTarget(repeated), "'x' is sampled more than once"),
        (lambda: ModelTarget(poutine.block(hierarchical, hide=["mu"])), "'theta' differs"),
        (lambda: observing(lambda x: dist.Normal(x, torch.rand(())), Y), "'y' differs"),
        (lambda: single(lambda: dist.Poisson(1.0)), "'x' is discrete"),
        (lambda: single(lambda: dist.ProjectedNormal(Y)), "'x'.*no bijection"),
        (lambda: observing(lambda x: dist.Normal(x, 1.0), Y * math.nan), "'y' have 3 NaN"),
        (lambda: observing(lambda x: dist.Exponential(x.exp()), Y - 2), "'y' have 1.*outside"),
        (lambda: observing(lambda x: dist.Poisson(x.exp()), Y / 2), "'y' have 2.*outside"),
        (lambda: observing(lambda x: dist.Bernoulli(logits=x), Y), "'y' have 2.*outside"),
        (lambda: observing(lambda x: dist.Categorical(logits=x * Y), Y), "'y' have 1.*outside"),
    ],
)
def test_refusals_name_the_site(build, message):
    with pytest.raises(ModelError, match=message):
        build()


@pytest.mark.parametrize("far_shapes", [{"a": (), "b": ()}, {}, {"a": (2,)}])
def test_changing_latents_are_caught_at_any_evaluation(far_shapes):
    def model():
        x = pyro.sample("x", dist.Normal(0.0, 1.0))
        for name, shape in (far_shapes if x > 10 else {"a": ()}).items():
            pyro.sample(name, dist.Normal(0.0, 1.0).expand(shape))

    target = ModelTarget(model)
    with pytest.raises(ModelError, match="Site '[ab]' (appears|changed)"):
        target.evaluate(at(0.0, 11.0))


def test_layout_sorts_names_and_unpacks_batches():
    layout = Layout({"b": (2,), "a": ()}, {"a": torch.float32, "b": torch.float64})
    flat = layout.checked_pack({"b": np.array([2, 3]), "a": 1}, "start")
    assert_close(flat, at(1.0, 2.0, 3.0))
    assert layout.spans == {"a": slice(0, 1), "b": slice(1, 3)}
    unpacked = layout.unpack(flat.expand(4, 3))
    assert_close(unpacked, {"a": torch.ones(4), "b": at(2.0, 3.0).expand(4, 2)})


@pytest.mark.parametrize(
    "given, message",
    [
        ({}, "start lacks 'a'"),
        ({"a": 0, "c": 0}, "unknown 'c'"),
        ({"a": [0, 0]}, r"start\['a'\] has shape \(2,\)"),
        ({"a": math.nan}, r"start\['a'\] holds NaN"),
        ({"a": "one"}, r"start\['a'\] must be a tensor"),
    ],
)
def test_checked_pack_names_the_fault(given, message):
    with pytest.raises(ValueError, match=message):
        Layout({"a": ()}, {"a": torch.float32}).checked_pack(given, "start")


def test_potential_target():
    target = PotentialTarget(lambda params: params["x"].log().sum(), {"x": Y})
    assert_close(target.draw_start(), Y.double())
    assert log_density(target, 1.0, 1.0, math.e) == pytest.approx(-1)
    assert "nan at 'potential_fn'" in target.explain(-Y.double())
    with pytest.raises(ModelError, match="no prior"):
        target.sample_prior()
    with pytest.raises(ModelError, match="initial_params"):
        PotentialTarget(lambda params: 0.0, None)
