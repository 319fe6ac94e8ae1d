"""The examples' known answers agree with their Pyro models, by Monte Carlo without our kernels."""

from collections.abc import Iterator
from types import ModuleType

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from torch import Tensor
from torch.distributions import biject_to

from models import EXAMPLES, eight_schools
from models.common import Answer, Moments

PARTICLES = 40_000
MAX_STANDARD_ERRORS = 4.5
Weighted = tuple[dict[str, Tensor], Tensor]  # draws by site, normalised weights


@pytest.fixture(autouse=True)
def seeded_float64() -> Iterator[None]:
    previous = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    pyro.set_rng_seed(0)
    yield
    torch.set_default_dtype(previous)


def prior_trace(example: ModuleType) -> poutine.Trace:
    return poutine.util.prune_subsample_sites(
        poutine.trace(example.model).get_trace(*example.data())
    )


def ancestral_sample(example: ModuleType) -> Weighted:
    with pyro.plate("particle", PARTICLES, dim=-2):
        trace = prior_trace(example)
    draws = {name: trace.nodes[name]["value"] for name in trace.stochastic_nodes}
    return draws, torch.full((PARTICLES,), 1 / PARTICLES)


def importance_sample(example: ModuleType) -> Weighted:
    """Adaptive importance sampling. The answer seeds the proposal, which cannot bias the result."""
    args, answer, trace = example.data(), example.answer(), prior_trace(example)
    transforms = {name: biject_to(trace.nodes[name]["fn"].support) for name in answer}
    start = [transforms[name].inv(torch.as_tensor(answer[name].mean)) for name in answer]

    def log_density(point: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        values, total = {}, torch.zeros(())
        pieces = point.split([value.numel() for value in start])
        for (name, transform), piece, like in zip(transforms.items(), pieces, start, strict=True):
            free = piece.reshape(like.shape)
            values[name] = transform(free)
            total = total + transform.log_abs_det_jacobian(free, values[name]).sum()
        conditioned = poutine.trace(poutine.condition(example.model, values)).get_trace(*args)
        return total + conditioned.log_prob_sum(), values

    mean = torch.cat([value.reshape(-1) for value in start])
    covariance = 0.25 * torch.eye(len(mean))
    for particles in (PARTICLES // 4,) * 4 + (PARTICLES,):
        proposal = dist.MultivariateStudentT(5.0, mean, torch.linalg.cholesky(covariance))
        points = proposal.sample((particles,))
        with pyro.validation_enabled(False):  # validation branches on values, which vmap forbids
            log_target, draws = torch.vmap(log_density)(points)
        weights = (log_target.nan_to_num(-torch.inf) - proposal.log_prob(points)).softmax(0)
        mean, covariance = weights @ points, torch.cov(points.T, aweights=weights)
    assert 1 / weights.square().sum() > PARTICLES / 20
    return draws, weights


def worst_error(sample: Weighted, answer: Answer) -> float:
    """The largest error of a mean or a variance, in Monte Carlo standard errors."""
    draws, weights = sample[0], sample[1].numpy()
    errors = []
    for name, (mean, sd) in answer.items():
        centred = draws[name].reshape(PARTICLES, -1).numpy() - mean
        for deviation in (centred, centred**2 - sd**2):
            error = weights @ deviation
            errors.extend(abs(error) / np.sqrt(weights**2 @ (deviation - error) ** 2))
    return float(np.max(errors))


@pytest.mark.parametrize("name", EXAMPLES)
def test_answer_matches_the_model(name: str) -> None:
    example = EXAMPLES[name]
    sample = importance_sample if prior_trace(example).observation_nodes else ancestral_sample
    assert worst_error(sample(example), example.answer()) < MAX_STANDARD_ERRORS


def test_a_slightly_wrong_answer_is_noticed() -> None:
    sample = importance_sample(eight_schools)
    mean, sd = eight_schools.answer()["mu"]
    for wrong in (Moments(mean + 0.1 * sd, sd), Moments(mean, 1.05 * sd)):
        assert worst_error(sample, {"mu": wrong}) > MAX_STANDARD_ERRORS


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", EXAMPLES)
def test_answer_covers_every_latent_in_either_dtype(name: str, dtype: torch.dtype) -> None:
    torch.set_default_dtype(dtype)
    trace, answer = prior_trace(EXAMPLES[name]), EXAMPLES[name].answer()
    assert set(answer) == set(trace.stochastic_nodes)
    for site, (mean, sd) in answer.items():
        value = trace.nodes[site]["value"]
        assert value.shape == np.shape(mean) == np.shape(sd)
        assert value.dtype == dtype
