"""A walk through the distributions, constraints and functions that models are written with."""

import pyro
import pyro.distributions as dist
import pytest
import torch
import torch.nn.functional as F
from pyro.distributions import constraints
from torch.distributions import biject_to, transform_to

from pyro_samplers.compiler import Stream, compile_function
from pyro_samplers.target import ModelTarget

from .agreement import assert_agrees, assert_same, named, normals, with_gradients

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def covariance(v):
    return v.exp().diag_embed() + 0.2


def factor(v):
    return covariance(v).tril()


def normal_pair(v):
    return dist.Normal(v, v.exp())


# Each is built from a real, a positive number and a real vector of three.
CONTINUOUS = {
    "AffineBeta": lambda r, p, v: dist.AffineBeta(p, 2.0, -1.0, 3.0),
    "AsymmetricLaplace": lambda r, p, v: dist.AsymmetricLaplace(r, p, p + 1),
    "Beta": lambda r, p, v: dist.Beta(p, p + 1),
    "Cauchy": lambda r, p, v: dist.Cauchy(r, p),
    "Chi2": lambda r, p, v: dist.Chi2(p),
    "ContinuousBernoulli": lambda r, p, v: dist.ContinuousBernoulli(logits=r),
    "Dirichlet": lambda r, p, v: dist.Dirichlet(v.exp()),
    "Exponential": lambda r, p, v: dist.Exponential(p),
    "FisherSnedecor": lambda r, p, v: dist.FisherSnedecor(p + 2, p + 3),
    "Folded": lambda r, p, v: dist.FoldedDistribution(dist.StudentT(3.0, r, p)),
    "Gamma": lambda r, p, v: dist.Gamma(p, p + 1),
    "Gumbel": lambda r, p, v: dist.Gumbel(r, p),
    "HalfCauchy": lambda r, p, v: dist.HalfCauchy(p),
    "HalfNormal": lambda r, p, v: dist.HalfNormal(p),
    "InverseGamma": lambda r, p, v: dist.InverseGamma(p + 2, p),
    "Kumaraswamy": lambda r, p, v: dist.Kumaraswamy(p, p + 1),
    "LKJ": lambda r, p, v: dist.LKJ(3, p),
    "LKJCholesky": lambda r, p, v: dist.LKJCholesky(4, p),
    "Laplace": lambda r, p, v: dist.Laplace(r, p),
    "LogNormal": lambda r, p, v: dist.LogNormal(r, p),
    "Logistic": lambda r, p, v: dist.Logistic(r, p),
    "LogisticNormal": lambda r, p, v: dist.LogisticNormal(v, p),
    "LowRankMultivariateNormal": lambda r, p, v: dist.LowRankMultivariateNormal(
        v, factor(v)[:, :2], v.exp()
    ),
    "MaskedMixture": lambda r, p, v: dist.MaskedMixture(
        normals(3) > 0, normal_pair(v), dist.Cauchy(v, p)
    ),
    "MixtureOfDiagNormals": lambda r, p, v: dist.MixtureOfDiagNormals(factor(v), covariance(v), v),
    "MixtureSameFamily": lambda r, p, v: dist.MixtureSameFamily(
        dist.Categorical(logits=v), normal_pair(v)
    ),
    "MultivariateNormal": lambda r, p, v: dist.MultivariateNormal(v, covariance(v)),
    "MultivariateNormal precision": lambda r, p, v: dist.MultivariateNormal(v, None, covariance(v)),
    "MultivariateStudentT": lambda r, p, v: dist.MultivariateStudentT(p + 2, v, factor(v)),
    "Normal": lambda r, p, v: dist.Normal(r, p),
    "Pareto": lambda r, p, v: dist.Pareto(0.5, p + 1),
    "ProjectedNormal": lambda r, p, v: dist.ProjectedNormal(v),
    "RelaxedBernoulli": lambda r, p, v: dist.RelaxedBernoulli(p, logits=r),
    "RelaxedOneHotCategorical": lambda r, p, v: dist.RelaxedOneHotCategorical(p + 1, logits=v),
    "SkewLogistic": lambda r, p, v: dist.SkewLogistic(r, p, p + 1),
    "SoftAsymmetricLaplace": lambda r, p, v: dist.SoftAsymmetricLaplace(r, p, p + 1),
    "SoftLaplace": lambda r, p, v: dist.SoftLaplace(r, p),
    "StudentT": lambda r, p, v: dist.StudentT(p + 1, r, p),
    "Transformed": lambda r, p, v: dist.TransformedDistribution(
        normal_pair(v).to_event(1), dist.transforms.OrderedTransform()
    ),
    "Uniform": lambda r, p, v: dist.Uniform(-1 - 0.01 * p, 2 + 0.01 * p),
    "VonMises": lambda r, p, v: dist.VonMises(r, p),
    "Weibull": lambda r, p, v: dist.Weibull(p, p + 1),
    "Wishart": lambda r, p, v: dist.Wishart(torch.tensor(5.0), covariance(v)),
}
LIKELIHOODS = {
    "Bernoulli": lambda r, p, v: dist.Bernoulli(r.sigmoid()),
    "Bernoulli logits": lambda r, p, v: dist.Bernoulli(logits=r),
    "BetaBinomial": lambda r, p, v: dist.BetaBinomial(p, p + 1, 9),
    "Binomial": lambda r, p, v: dist.Binomial(9, logits=r),
    "Categorical": lambda r, p, v: dist.Categorical(v.exp()),
    "DirichletMultinomial": lambda r, p, v: dist.DirichletMultinomial(v.exp(), 5),
    "DiscreteHMM": lambda r, p, v: dist.DiscreteHMM(v, covariance(v), normal_pair(v), duration=5),
    "ExtendedBinomial": lambda r, p, v: dist.ExtendedBinomial(9, logits=r),
    "GammaPoisson": lambda r, p, v: dist.GammaPoisson(p, p + 1),
    "GaussianHMM": lambda r, p, v: dist.GaussianHMM(
        *(normal_pair(v[:2]).to_event(1), factor(v[1:]) / 3, normal_pair(v[1:]).to_event(1)),
        *(v[:2, None], normal_pair(v[:1]).to_event(1), False, 5),
    ),
    "Geometric": lambda r, p, v: dist.Geometric(logits=r),
    "Geometric probs": lambda r, p, v: dist.Geometric(r.sigmoid()),
    "LogNormalNegativeBinomial": lambda r, p, v: dist.LogNormalNegativeBinomial(p, r, p),
    "Multinomial": lambda r, p, v: dist.Multinomial(5, logits=v),
    "NegativeBinomial": lambda r, p, v: dist.NegativeBinomial(p, logits=r),
    "OneHotCategorical": lambda r, p, v: dist.OneHotCategorical(logits=v),
    "OrderedLogistic": lambda r, p, v: dist.OrderedLogistic(r, v.exp().cumsum(0)),
    "Poisson": lambda r, p, v: dist.Poisson(p),
    "ZeroInflatedNegativeBinomial": lambda r, p, v: dist.ZeroInflatedNegativeBinomial(
        p, logits=r, gate_logits=v[0]
    ),
    "ZeroInflatedPoisson": lambda r, p, v: dist.ZeroInflatedPoisson(p, gate=r.sigmoid()),
}
# For those without a sampler.
DATA = {"DiscreteHMM": normals(6, 5), "LogNormalNegativeBinomial": torch.arange(6.0).double()}
# Their samplers loop until a draw is accepted, or look at the draw in Python.
NO_NATIVE_SAMPLER = {"VonMises", "Wishart"}
OBSERVED_ONLY = {"ProjectedNormal"}


def model_of(build, latent, data=None):
    def model():
        parameters = pyro.sample("parameters", dist.Normal(torch.zeros(5), 0.3).to_event(1))
        fn = build(parameters[0], parameters[1].exp(), parameters[2:])
        if latent:
            pyro.sample("latent", fn)
        if data is not None:
            pyro.sample("data", fn.expand_by(data.shape[:1]), obs=data)

    return model


@pytest.mark.parametrize("name", CONTINUOUS | LIKELIHOODS)
def test_density_and_gradient(name):
    build = (CONTINUOUS | LIKELIHOODS)[name]
    fn = build(torch.tensor(0.1), torch.tensor(1.0), torch.zeros(3))
    data = DATA[name] if name in DATA else fn.sample((6,))
    latent = name in CONTINUOUS and name not in OBSERVED_ONLY
    target = ModelTarget(model_of(build, latent, data))
    function = with_gradients(lambda x: tuple(target.evaluate(x)))
    first, second = (0.3 * target.draw_start() for _ in range(2))
    expected = function(second)
    assert expected[0].isfinite()
    assert_same(compile_function(function, (first,))(second), expected)


def test_a_float32_model_is_computed_in_float64():
    torch.set_default_dtype(torch.float32)
    target = ModelTarget(model_of(CONTINUOUS["StudentT"], True, normals(70).float()))
    function, x = with_gradients(lambda x: target.evaluate(x).log_density), target.draw_start()
    assert_same(compile_function(function, (-x,))(x), function(x), tolerance=1e-4)


@pytest.mark.parametrize("name", sorted(CONTINUOUS.keys() - NO_NATIVE_SAMPLER - OBSERVED_ONLY))
def test_drawing_from_the_prior(name):
    target = ModelTarget(model_of(CONTINUOUS[name], latent=True))

    def draw():
        values = target.sample_prior()
        return values, target.unconstrain(values), target.log_prior(values)

    values, position, log_prior = compile_function(draw, ())(stream=Stream(1))
    assert log_prior.isfinite()
    assert_same((position, log_prior), (target.unconstrain(values), target.log_prior(values)))


CONSTRAINTS = {
    **named(constraints, "positive nonnegative unit_interval simplex corr_cholesky corr_matrix"),
    **named(constraints, "lower_cholesky positive_definite ordered_vector positive_ordered_vector"),
    **named(constraints, "sphere softplus_positive softplus_lower_cholesky unit_lower_cholesky"),
    "less_than": constraints.less_than(2.0),
    "interval": constraints.interval(-1.0, 2.0),
    "stack": constraints.stack([constraints.positive, constraints.real] * 3, -1),
}


@pytest.mark.parametrize("name", CONSTRAINTS)
def test_transforms_onto_constraints(name):
    def function(x):
        try:
            transform = biject_to(CONSTRAINTS[name])
        except NotImplementedError:
            return transform_to(CONSTRAINTS[name])(x)
        y = transform(x)
        return y, transform.log_abs_det_jacobian(x, y), transform.inv(y.detach())

    assert_agrees(function, (6, 6))


def labels(x):
    return torch.arange(len(x)) % x.shape[1]


FUNCTIONS = {
    **named(F, "elu selu celu gelu silu mish leaky_relu relu6 hardtanh softsign tanhshrink"),
    **named(F, "hardswish softshrink normalize"),
    **named(torch, "diff trace nansum sinc"),
    "tanh gelu": lambda x: F.gelu(x, approximate="tanh"),
    "linear": lambda x: F.linear(x, x[:4], x[:4, 0]),
    "layer_norm": lambda x: F.layer_norm(x, x.shape[1:], x[0], x[1]),
    "embedding": lambda x: F.embedding(labels(x), x),
    "cross_entropy": lambda x: F.cross_entropy(x, labels(x)),
    "binary_cross_entropy": lambda x: F.binary_cross_entropy(x.sigmoid(), (x > 0).double()),
    "losses": lambda x: F.mse_loss(x[0], x[1]) + F.huber_loss(x[0], x[1]) + F.l1_loss(x[0], x[1]),
    "einsum": lambda x: torch.einsum("ij,kj,k->i", x, x, x[:, 0]),
    "outer and kron": lambda x: (torch.outer(x[0], x[1]), torch.kron(x[:2, :2], x[:3])),
    "block_diag": lambda x: torch.block_diag(x, x[:2].exp()),
    "cdist": lambda x: (
        torch.cdist(x, x[:5] + 1),
        torch.cdist(x[:5], x[:5]),
        torch.cdist(x, -x, 1),
    ),
    "logcumsumexp": lambda x: (x.logcumsumexp(0), x.logcumsumexp(1)),
    "roll": lambda x: (x.roll(2, 0), x.roll(-1)),
    "sort": lambda x: (*x.sort(0), *x.round().sort(stable=True, descending=True), x.argsort(1)),
    "topk": lambda x: tuple(x.topk(2, 0)),
    "searchsorted": lambda x: torch.searchsorted(torch.linspace(-1, 1, 5), x),
    "bucketize": lambda x: torch.bucketize(x.round(), torch.linspace(-1, 1, 5), right=True),
    "unfold": lambda x: x.unfold(0, 3, 2).exp(),
    "take": lambda x: x.take(labels(x)),
    "masked_select": lambda x: x.masked_select(normals(*x.shape) > 0),
    "repeat_interleave": lambda x: (x.repeat_interleave(2, 0), x.repeat_interleave(labels(x), 0)),
    "index_copy and index_fill": lambda x: x.index_copy(0, labels(x)[:2], x[2:4]).index_fill(
        1, labels(x)[:1], 2.0
    ),
    "mvlgamma": lambda x: (x.exp() + 2).mvlgamma(3),
    "normal cdf": lambda x: (
        dist.Normal(x[0], 1.0, False).cdf(x) + dist.Normal(0, 1).icdf(x.sigmoid())
    ),
    "inference mode": torch.inference_mode()(lambda x: x.T.reshape(-1).max(x[0, 0])),
    "conv1d": lambda x: (
        F.conv1d(x.T[:1], x[:7, 1].view(1, 1, 7), padding=6),
        F.conv1d(x.T, x[:8].reshape(2, 3, 4), x[0, :2], padding="same"),
        F.conv1d(x.view(2, 3, 15), x[:6, None], stride=(2,), padding=1, dilation=2, groups=3),
    ),
    "var_mean": lambda x: torch.var_mean(x, 0),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions(name):
    assert_agrees(FUNCTIONS[name], (30, 3))
