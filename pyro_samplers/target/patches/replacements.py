"""Functions of torch and Pyro that round or cost too much, and what replaces them in a model.

Torch clamps a probability at the rounding error of its dtype, so that in float32 a chance of 1e-9
counts as one of 1e-7. And n + 1 is n for a large total count.
"""

import copy
import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from importlib import import_module
from typing import Any

import numpy as np
import torch
from pyro.distributions import (
    BetaBinomial,
    Binomial,
    DirichletMultinomial,
    GammaPoisson,
    GaussianHMM,
    InverseGamma,
    MultivariateStudentT,
    SkewLogistic,
    ZeroInflatedDistribution,
)
from pyro.ops.special import log_binomial
from torch import Tensor
from torch.distributions import (
    Bernoulli,
    Categorical,
    Dirichlet,
    FisherSnedecor,
    Gamma,
    LKJCholesky,
    LowRankMultivariateNormal,
    NegativeBinomial,
    Normal,
    StudentT,
    VonMises,
)
from torch.distributions.utils import clamp_probs, probs_to_logits
from torch.nn.functional import logsigmoid

from . import kalman
from .incomplete_gamma import with_shape_gradient

LogProb = Callable[[Any, Tensor], Tensor]

_DERIVED_LOGITS = vars(Bernoulli)["logits"], vars(Categorical)["logits"]
_STIRLING_FROM = 2.0**24
_MOST_DEGREES = 2.0**30  # of freedom, past which rounding outweighs the gap to the limit
_ROUNDING_PER_CONCENTRATION = 2.0**-44  # a few terms of a log a, each good to 2⁻⁵³, for a < 1e30
_HARMLESS = 2.0**27  # a concentration whose rounding is under 1e-5
_MOST_EXCESS = 1e-5  # of a sum over 1 that rounding explains
_torch_bernoulli, _torch_expand_categorical = Bernoulli.log_prob, Categorical.expand
_pyro_beta_binomial, _pyro_zero_inflated = BetaBinomial.log_prob, ZeroInflatedDistribution.log_prob
_torch_new_categorical, _torch_dirichlet = Categorical.__init__, Dirichlet.log_prob
_torch_normal, _MANY_ROWS = Normal.log_prob, 2**15


def _logits(probs: Tensor, is_binary: bool = False) -> Tensor:
    return probs_to_logits(probs.double(), is_binary).to(torch.result_type(probs, 1.0))


def _log_binomial(n: Tensor, k: Any, tol: float = 0.0) -> Tensor:
    dtype = torch.promote_types(torch.result_type(n, 1.0), torch.result_type(n, k))
    if n.requires_grad and torch.is_tensor(k):  # Pyro's has no gradient
        return _log_multisets(n.double() - k + 1, k).to(dtype)
    return log_binomial(n.double(), k.double() if torch.is_tensor(k) else k, tol).to(dtype)


@wraps(Binomial.log_prob)
def _binomial(fn: torch.distributions.Binomial, value: Tensor) -> Tensor:
    """Torch subtracts two terms that grow with the logits. Here they cancel in the slope."""
    n, logits = fn.total_count, fn.logits
    slope = value - n * (1 + logits.detach().sign()) / 2
    ways = _log_binomial(n, value, getattr(fn, "approx_log_prob_tol", 0.0))
    return slope * logits - n * logits.abs().neg().exp().log1p() + ways


def _inverse_gamma(fn: InverseGamma, value: Tensor) -> Tensor:
    """Pyro goes through the square of the value, which a vague prior makes overflow."""
    shape, rate = fn.concentration, fn.rate
    return shape * rate.log() - shape.lgamma() - torch.xlogy(shape + 1, value) - rate / value


@wraps(Dirichlet.log_prob)
def _dirichlet(fn: Dirichlet, value: Tensor) -> Tensor:
    """The score of the value scaled to a sum of 1, which it may miss by float32's rounding.

    Any excess would make the density rise with the concentration for ever. Beta's goes through it.
    """
    excess = value.detach().sum(-1, dtype=torch.float64) - 1
    rounding = torch.where(excess.abs() < _MOST_EXCESS, excess, 0.0).to(value.dtype)
    return _torch_dirichlet(fn, value) - fn.concentration.sum(-1) * rounding


def _log_multisets(size: Tensor, count: Tensor) -> Tensor:
    """The logarithm of Γ(size + count) / (Γ(size) count!).

    Near the Poisson limit, the difference of two lgammas is rounding alone, and Stirling's serves.
    """
    dtype, size, count = torch.result_type(size, count), size.double(), count.double()
    small, large = size.clamp(max=_STIRLING_FROM), size.clamp(min=_STIRLING_FROM)
    exact = (small + count).lgamma() - small.lgamma()
    stirling = (large + count - 0.5) * (count / large).log1p() + count * (large.log() - 1)
    return (torch.where(size < _STIRLING_FROM, exact, stirling) - (1 + count).lgamma()).to(dtype)


@wraps(NegativeBinomial.log_prob)
def _negative_binomial(fn: NegativeBinomial, value: Tensor) -> Tensor:
    size, logits = fn.total_count, fn.logits
    ways = _log_multisets(size, value).masked_fill(size + value == 0, 0.0)
    return size * logsigmoid(-logits) + value * logsigmoid(logits) + ways


@wraps(GammaPoisson.log_prob)
def _gamma_poisson(fn: GammaPoisson, value: Tensor) -> Tensor:
    size, rate = fn.concentration, fn.rate
    return _log_multisets(size, value) - size * rate.reciprocal().log1p() - value * rate.log1p()


@wraps(BetaBinomial.log_prob)
def _beta_binomial(fn: BetaBinomial, value: Tensor) -> Tensor:
    if fn.approx_log_prob_tol:
        return _pyro_beta_binomial(fn, value)
    a, b, total, count = (
        x.double() for x in (fn.concentration1, fn.concentration0, fn.total_count, value)
    )
    terms = _log_multisets(a, count) + _log_multisets(b, total - count)
    dtype = torch.result_type(fn.concentration1, value)
    return (terms - _log_multisets(a + b, total)).to(dtype)


@wraps(DirichletMultinomial.log_prob)
def _dirichlet_multinomial(fn: DirichletMultinomial, value: Tensor) -> Tensor:
    sizes, counts = fn.concentration.double(), value.double()
    terms = _log_multisets(sizes, counts).sum(-1) - _log_multisets(sizes.sum(-1), counts.sum(-1))
    return terms.to(torch.result_type(fn.concentration, value))


def _with_few_degrees(log_prob: LogProb, *names: str) -> LogProb:
    """A score whose degrees of freedom stop short of where its lgammas cancel."""

    @wraps(log_prob)
    def limited(fn: Any, value: Tensor) -> Tensor:
        fn = copy.copy(fn)
        vars(fn).update({name: getattr(fn, name).clamp(max=_MOST_DEGREES) for name in names})
        return log_prob(fn, value)

    return limited


def _rounded_down(log_prob: LogProb) -> LogProb:
    """A score that is a small difference of terms of size a log a, less a bound on its rounding.

    Where the concentration a is huge, rounding would raise false peaks that hold a chain for good.
    """

    @wraps(log_prob)
    def lowered(fn: Any, value: Tensor) -> Tensor:
        concentration = fn.concentration.sum(-1) if isinstance(fn, Dirichlet) else fn.concentration
        bound = _ROUNDING_PER_CONCENTRATION * (concentration - _HARMLESS).relu()
        return log_prob(fn, value) - bound

    return lowered


@wraps(ZeroInflatedDistribution.log_prob)
def _zero_inflated(fn: ZeroInflatedDistribution, value: Tensor) -> Tensor:
    """Pyro adds the gate's logits and takes them away, so that huge ones swallow the base."""
    if "gate" in vars(fn):
        return _pyro_zero_inflated(fn, value)
    gate, base = torch.broadcast_tensors(fn.gate_logits, fn.base_dist.log_prob(value))
    either = torch.stack([gate, base], -1).logsumexp(-1)
    return torch.where(value == 0, either, base) + logsigmoid(-gate)


@wraps(LowRankMultivariateNormal.log_prob)
def _low_rank_normal(fn: LowRankMultivariateNormal, value: Tensor) -> Tensor:
    """Torch's distance is a difference, which is rounding alone where a variance is tiny.

    Here it is the least sum of squares over the factors' scores, so any error lowers the density.
    """
    factor, variances = fn._unbroadcasted_cov_factor, fn._unbroadcasted_cov_diag
    root, offset = fn._capacitance_tril, value - fn.loc
    weights = torch.cholesky_solve(factor.mT / variances.unsqueeze(-2), root)
    scores = (weights * offset.unsqueeze(-2)).sum(-1)
    residuals = offset - (factor * scores.unsqueeze(-2)).sum(-1)
    distance = (residuals.square() / variances).sum(-1) + scores.square().sum(-1)
    log_determinant = 2 * root.diagonal(dim1=-2, dim2=-1).log().sum(-1) + variances.log().sum(-1)
    return -0.5 * (fn.event_shape[0] * math.log(math.tau) + log_determinant + distance)


@wraps(SkewLogistic.log_prob)
def _skew_logistic(fn: SkewLogistic, value: Tensor) -> Tensor:
    """Pyro's asymmetry + 1 rounds the slope of the left tail away."""
    z = (value - fn.loc) / fn.scale
    return fn.asymmetry * logsigmoid(z) + logsigmoid(-z) + fn.asymmetry.log() - fn.scale.log()


@wraps(Bernoulli.log_prob)  # or it would pass for a user's own
def _bernoulli(fn: Bernoulli, value: Tensor) -> Tensor:
    """Torch turns probabilities into logits and back, at twice the cost."""
    if not _has_only_probs(fn):
        return _torch_bernoulli(fn, value)
    probs = clamp_probs(fn.probs.double())
    terms = value * probs.log() + (1 - value.double()) * (-probs).log1p()
    return terms.to(torch.promote_types(torch.result_type(fn.probs, 1.0), value.dtype))


@wraps(Normal.log_prob)
def _normal(fn: Normal, value: Tensor) -> Tensor:
    """Torch repeats an expanded scale in three temporaries. A slice's gradient would cost more."""
    if fn.scale.numel() >= _MANY_ROWS and not fn.scale.requires_grad:
        fn = copy.copy(fn)
        vars(fn)["scale"] = fn.scale[tuple(slice(None if x else 1) for x in fn.scale.stride())]
    return _torch_normal(fn, value)


@wraps(Categorical.__init__)
def _new_categorical(
    fn: Categorical, probs: Any = None, logits: Any = None, validate_args: Any = None
) -> None:
    """Torch's logsumexp of huge equal logits is their own value, which makes each one certain."""
    if isinstance(logits, Tensor) and logits.dim():
        logits = logits - logits.detach().amax(-1, keepdim=True)
    _torch_new_categorical(fn, probs, logits, validate_args)


def _expand_categorical(fn: Categorical, batch_shape: Any, _instance: Any = None) -> Categorical:
    new = _torch_expand_categorical(fn, batch_shape, _instance)
    for name in {"probs", "logits"} & vars(new).keys():
        vars(new)[name]._unexpanded = _unexpanded(getattr(fn, name))
    return new


@wraps(Categorical.log_prob)
def _categorical(fn: Categorical, value: Tensor) -> Tensor:
    """Torch scores every category for every row before it picks one."""
    from_probs = _has_only_probs(fn)
    table = _unexpanded(fn.probs if from_probs else fn.logits)
    *batch, size = table.shape
    value = value.long().expand(np.broadcast_shapes(value.shape, fn.batch_shape))
    if value.shape == tuple(batch):
        picked = table.gather(-1, value.unsqueeze(-1)).squeeze(-1)
    else:
        rows = torch.arange(math.prod(batch), device=table.device).reshape(batch)
        columns = torch.where(value < 0, size, value)  # to be refused, and not to wrap around
        picked = table.reshape(-1, size)[rows, columns]
    return _logits(picked) if from_probs else picked


def _unexpanded(table: Tensor) -> Tensor:
    return getattr(table, "_unexpanded", table)


def _has_only_probs(fn: Any) -> bool:
    """Whether the logits have yet to be derived from the probabilities, and in torch's way."""
    return "logits" not in vars(fn) and inspect.getattr_static(fn, "logits") in _DERIVED_LOGITS


_FAMILIES = "bernoulli binomial categorical geometric negative_binomial relaxed_bernoulli".split()
_BY_MODULE = [
    *[(f"torch.distributions.{name}", "probs_to_logits", _logits) for name in _FAMILIES],
    ("pyro.distributions.zero_inflated", "probs_to_logits", _logits),
    ("pyro.distributions.conjugate", "log_binomial", _log_binomial),
    ("pyro.distributions.hmm", "matrix_and_mvn_to_gaussian", kalman.matrix_and_mvn_to_gaussian),
]
_INCOMPLETE_GAMMAS = [
    *[(owner, name) for owner in (torch, Tensor) for name in ("igamma", "igammac")],
    *[(torch.special, name) for name in ("gammainc", "gammaincc")],
]
_REPLACEMENTS: list[tuple[Any, str, Any]] = [
    *[(import_module(module), name, function) for module, name, function in _BY_MODULE],
    *[(*where, with_shape_gradient(getattr(*where))) for where in _INCOMPLETE_GAMMAS],
    (GaussianHMM, "log_prob", kalman.floored_log_prob),
    *[(kind, "log_prob", _rounded_down(kind.log_prob)) for kind in (Gamma, LKJCholesky, VonMises)],
    (Dirichlet, "log_prob", _rounded_down(_dirichlet)),
    (InverseGamma, "log_prob", _rounded_down(_inverse_gamma)),
    (NegativeBinomial, "log_prob", _negative_binomial),
    (GammaPoisson, "log_prob", _gamma_poisson),
    (BetaBinomial, "log_prob", _beta_binomial),
    (DirichletMultinomial, "log_prob", _dirichlet_multinomial),
    (StudentT, "log_prob", _with_few_degrees(StudentT.log_prob, "df")),
    (MultivariateStudentT, "log_prob", _with_few_degrees(MultivariateStudentT.log_prob, "df")),
    (FisherSnedecor, "log_prob", _with_few_degrees(FisherSnedecor.log_prob, "df1", "df2")),
    (ZeroInflatedDistribution, "log_prob", _zero_inflated),
    (LowRankMultivariateNormal, "log_prob", _low_rank_normal),
    (SkewLogistic, "log_prob", _skew_logistic),
    (Binomial, "log_prob", _binomial),
    (torch.distributions.Binomial, "log_prob", _binomial),
    (Bernoulli, "log_prob", _bernoulli),
    (Normal, "log_prob", _normal),
    (Categorical, "log_prob", _categorical),
    (Categorical, "__init__", _new_categorical),
    (Categorical, "expand", _expand_categorical),
]


@contextmanager
def unreplaced() -> Iterator[None]:
    """A context with torch's own scores, which checkpoints of format 1 hold.

    The caller must hold Pyro's lock.
    """
    all_of_them, _REPLACEMENTS[:] = _REPLACEMENTS[:], []
    try:
        yield
    finally:
        _REPLACEMENTS[:] = all_of_them


@contextmanager
def rounding_less() -> Iterator[None]:
    """A context in which the replacements are in force.

    They reach distributions inside others, and inside a ``pyro.factor``.
    """
    before = [getattr(owner, name) for owner, name, _ in _REPLACEMENTS]
    for owner, name, function in _REPLACEMENTS:
        setattr(owner, name, function)
    try:
        yield
    finally:
        for (owner, name, _), function in zip(_REPLACEMENTS, before, strict=True):
            setattr(owner, name, function)
