"""No distribution of torch or Pyro sends a whole model to torch."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.distributions import constraints

from pyro_samplers.chains.backend import Backend
from pyro_samplers.chains.compiled_model import CompiledModel
from pyro_samplers.chains.evaluation import Evaluator
from pyro_samplers.target import ModelTarget

from .agreement import assert_same, normals
from .test_coverage import CONTINUOUS, LIKELIHOODS, covariance, factor, normal_pair

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


def hidden_markov(v):
    pair = normal_pair(v[:2]).to_event(1)
    return pair, factor(v[1:]) / 3, pair, v[:2, None], normal_pair(v[:1]).to_event(1)


def joint(v, size):
    return dist.MultivariateNormal(v[:size], covariance(v[:size]))


def toroidal(r, p, v):
    return dist.SineBivariateVonMises(
        r, v[0], p + 1, p + 2, weighted_correlation=v[1].sigmoid() / 2
    )


LEAVES, MERGES = torch.tensor([0.0, 1.0, 2.0]).double(), torch.tensor([-1.0, 0.5]).double()
VECTOR, SERIES, GAPS = normals(3), normals(4, 1), normals(2, 3).where(normals(2, 3) > 0, math.nan)
NUMBER, ONE_HOT = torch.tensor(0.4).double(), torch.eye(3).double()[1]
#: Those that ``test_coverage`` lacks, as there, and each with an observation.
OTHERS = {
    "AVFMultivariateNormal": lambda r, p, v: (
        dist.AVFMultivariateNormal(v, factor(v), normals(2, 1, 3)),
        VECTOR,
    ),
    "CoalescentTimes": lambda r, p, v: (dist.CoalescentTimes(LEAVES, p), MERGES),
    "CoalescentTimesWithRate": lambda r, p, v: (
        dist.CoalescentTimesWithRate(LEAVES, v.exp()),
        MERGES,
    ),
    "Delta": lambda r, p, v: (dist.Delta(NUMBER, r), NUMBER),
    "Empirical": lambda r, p, v: (dist.Empirical(VECTOR, v), VECTOR[1]),
    "ExpandedDistribution": lambda r, p, v: (
        dist.ExpandedDistribution(dist.Normal(r, p), (3,)),
        VECTOR,
    ),
    "ExtendedBetaBinomial": lambda r, p, v: (dist.ExtendedBetaBinomial(p, p + 1, 9), ONE_HOT),
    "GammaGaussianHMM": lambda r, p, v: (
        dist.GammaGaussianHMM(
            *(dist.Gamma(p + 1, p), joint(v, 2), factor(v[1:]) / 3, joint(v, 2)),
            *(v[:2, None], joint(v, 1), False, 4),
        ),
        SERIES,
    ),
    "GaussianMRF": lambda r, p, v: (
        dist.GaussianMRF(joint(v, 1), joint(v, 2).expand([4]), joint(v, 2).expand([4])),
        SERIES,
    ),
    "GaussianScaleMixture": lambda r, p, v: (
        dist.GaussianScaleMixture(v.exp(), v[:2], v[1:].exp()),
        VECTOR,
    ),
    "GeneralizedPareto": lambda r, p, v: (torch.distributions.GeneralizedPareto(0, p, p), NUMBER),
    "GroupedNormalNormal": lambda r, p, v: (
        dist.GroupedNormalNormal(v[:2], p, v.exp(), torch.tensor([0, 1, 1])),
        VECTOR,
    ),
    "ImproperUniform": lambda r, p, v: (dist.ImproperUniform(constraints.real, (), ()), r),
    "Independent": lambda r, p, v: (dist.Independent(normal_pair(v), 1), VECTOR),
    "IndependentHMM": lambda r, p, v: (
        dist.IndependentHMM(dist.GaussianHMM(*hidden_markov(v), duration=4).expand([1])),
        SERIES,
    ),
    "LKJCorrCholesky": lambda r, p, v: (dist.LKJCorrCholesky(3, p), torch.eye(3).double()),
    "MaskedDistribution": lambda r, p, v: (normal_pair(v).mask(v > 0), VECTOR),
    "MixtureOfDiagNormalsSharedCovariance": lambda r, p, v: (
        dist.MixtureOfDiagNormalsSharedCovariance(factor(v), v.exp(), v),
        VECTOR,
    ),
    "NanMaskedMultivariateNormal": lambda r, p, v: (
        dist.NanMaskedMultivariateNormal(v, covariance(v)),
        GAPS,
    ),
    "NanMaskedNormal": lambda r, p, v: (dist.NanMaskedNormal(v, p), GAPS),
    "OMTMultivariateNormal": lambda r, p, v: (dist.OMTMultivariateNormal(v, factor(v)), VECTOR),
    "OneHotCategoricalStraightThrough": lambda r, p, v: (
        dist.OneHotCategoricalStraightThrough(logits=v),
        ONE_HOT,
    ),
    "OneOneMatching": lambda r, p, v: (dist.OneOneMatching(factor(v)), torch.tensor([1, 0, 2])),
    "OneTwoMatching": lambda r, p, v: (
        dist.OneTwoMatching(torch.cat([factor(v[:2]), covariance(v[1:])]), bp_iters=3),
        torch.tensor([1, 0, 0, 1]),
    ),
    "Rejector": lambda r, p, v: (dist.Rejector(dist.Normal(r, p), lambda x: -x * x, r), NUMBER),
    "RelaxedBernoulliStraightThrough": lambda r, p, v: (
        dist.RelaxedBernoulliStraightThrough(p, logits=r),
        NUMBER,
    ),
    "RelaxedOneHotCategoricalStraightThrough": lambda r, p, v: (
        dist.RelaxedOneHotCategoricalStraightThrough(p, logits=v),
        VECTOR.softmax(0),
    ),
    "SineBivariateVonMises": lambda r, p, v: (toroidal(r, p, v), VECTOR[:2]),
    "SineSkewed": lambda r, p, v: (
        dist.SineSkewed(toroidal(r, p, v), v[:2].tanh() / 2),
        VECTOR[:2],
    ),
    "SpanningTree": lambda r, p, v: (dist.SpanningTree(v), torch.tensor([[0, 1], [1, 2]])),
    "Stable": lambda r, p, v: (dist.Stable(1.2 + r.sigmoid() / 2, v[0].tanh(), p, v[1]), VECTOR),
    "StableWithLogProb": lambda r, p, v: (dist.StableWithLogProb(1.5, 0.0, p, r), VECTOR),
    "TruncatedPolyaGamma": lambda r, p, v: (dist.TruncatedPolyaGamma(NUMBER), r.sigmoid()),
    "Unit": lambda r, p, v: (dist.Unit(r), torch.zeros(0)),
    "VonMises3D": lambda r, p, v: (dist.VonMises3D(v + 1), ONE_HOT),
    "Wishart": lambda r, p, v: (dist.Wishart(p + 3, covariance(v)), covariance(VECTOR)),
    "ZeroInflatedDistribution": lambda r, p, v: (
        dist.ZeroInflatedDistribution(dist.Poisson(p), gate=r.sigmoid()),
        ONE_HOT,
    ),
}
NO_DENSITY = {"Distribution", "ExponentialFamily", "TorchDistribution", "LinearHMM"}
MEMBERS = vars(torch.distributions) | vars(dist)


def test_the_tables_have_every_distribution():
    bases = torch.distributions.Distribution, dist.Distribution
    names = {name for name, x in MEMBERS.items() if isinstance(x, type) and issubclass(x, bases)}
    args = torch.tensor(0.1), torch.tensor(1.0), torch.zeros(3)
    covered = {type(build(*args)).__name__ for build in (CONTINUOUS | LIKELIHOODS).values()}
    assert names - covered - OTHERS.keys() == NO_DENSITY


@pytest.mark.parametrize("name", OTHERS)
def test_it_compiles_with_varying_parameters(name):
    if {"Stable": "StableWithLogProb"}.get(name, name) not in MEMBERS:
        pytest.skip("its density came with a later torch or Pyro")

    def model():
        x = pyro.sample("x", dist.Normal(torch.zeros(5), 0.3).to_event(1))
        fn, value = OTHERS[name](x[0], x[1].exp(), x[2:])
        pyro.factor("data", fn.log_prob(value).sum())

    torch.set_default_dtype(torch.float64)
    target, (example, *others) = ModelTarget(model), 0.3 * normals(4, 5)
    compiled = CompiledModel(target, example, Backend.first("native", target))
    has_gradient = name != "GaussianScaleMixture"  # whose log_prob overwrites what autograd needs
    density = compiled.density_and_gradient if has_gradient else compiled.density
    for position in others:
        expected = Evaluator(target, has_gradient)(position)
        assert expected.log_density.isfinite()
        assert_same(density(position), expected, tolerance=1e-7)
