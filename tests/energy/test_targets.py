"""Energies and scores as targets, and annealed Langevin."""

import math
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from models.generative import diffusion
from models.generative.common import WEIGHTS, blobs, nearest_blob
from pyro_samplers import (
    EnergyModel,
    Langevin,
    MetropolisHastings,
    SamplingWarning,
    ScoreModel,
    annealed_langevin,
)
from tests.checks import Biased, assert_mean, assert_moments
from tests.running import draws_of, each_exact_kernel, run

pytestmark = pytest.mark.filterwarnings("error::pyro_samplers.SamplingWarning")


class Bowl(nn.Module):
    """N(2, 0.5) in each coordinate, once dropout is off."""

    def __init__(self):
        super().__init__()
        self.centre, self.dropout = nn.Parameter(torch.tensor(2.0)), nn.Dropout(0.5)

    def forward(self, x):
        assert x.dtype == self.centre.dtype
        return 2 * self.dropout(x - self.centre).square().reshape(len(x), -1).sum(1, keepdim=True)


@pytest.mark.parametrize(
    "kernel_class, shape, dtype",
    [(Langevin, (2, 3), torch.float32), (MetropolisHastings, (), torch.float64)],
)
def test_a_module_is_a_target_and_is_left_as_it_was(kernel_class, shape, dtype):
    energy = Bowl().to(dtype)
    kernel = kernel_class(pickle.loads(pickle.dumps(EnergyModel(energy, shape))))
    draws = draws_of(run(kernel), "x")
    assert_moments(draws, 2.0, 0.5)
    assert (draws.shape[2:], draws.dtype, kernel.backend) == (shape, dtype, "native")
    assert kernel.model.energy.dropout.training and kernel.model.energy.centre.grad is None


class BowlScore(Bowl):
    def forward(self, x):
        assert x.dtype == self.centre.dtype
        return -4 * self.dropout(x - self.centre)


@pytest.mark.filterwarnings("ignore::pyro_samplers.SamplingWarning")  # of such short chains
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("model_class, network", [(EnergyModel, Bowl), (ScoreModel, BowlScore)])
def test_chains_move_as_a_batch_in_the_networks_dtype(model_class, network, dtype):
    model = model_class(network().to(dtype), 2)
    kernel = Langevin(model, num_steps=1, step_size=0.25, adapt_step_size=False, thinning=1)
    starts = {"x": 2 + 0.5 * torch.randn(64, 2)}
    mcmc = run(kernel, draws=30, warmup=0, num_chains=64, vectorize=True, initial_params=starts)
    assert all(mcmc.diagnostics()["vectorised"].values())
    assert draws_of(mcmc, "x").dtype == dtype
    assert_moments(draws_of(mcmc, "x"), 2.0, 0.5)


@pytest.mark.filterwarnings("ignore::pyro_samplers.SamplingWarning")
def test_draws_come_back_in_a_dtype_that_numpy_lacks():
    kernel = MetropolisHastings(EnergyModel(Bowl().bfloat16(), 2), thinning=1)
    assert draws_of(run(kernel, draws=4, warmup=0), "x").dtype == torch.bfloat16


def test_a_later_run_sees_new_weights():
    energy = Bowl()
    kernel = Langevin(EnergyModel(energy, 1))
    run(kernel)
    energy.centre.data.fill_(-3.0)
    assert_moments(draws_of(run(kernel), "x"), -3.0, 0.5)


def test_an_energy_in_numpy():
    model = EnergyModel(lambda x: 2 * np.square(x.numpy(force=True) - 2), ())
    mcmc = run(MetropolisHastings(model, thinning=1), draws=400, warmup=100)
    assert_moments(draws_of(mcmc, "x"), 2.0, 0.5)


@each_exact_kernel
def test_a_score_alone_is_a_target(kernel_class):
    model = ScoreModel(lambda x: -torch.tanh((x - 1) / 2), 2)  # of the logistic distribution
    assert_moments(draws_of(run(kernel_class(model)), "x"), 1.0, math.pi / math.sqrt(3))


def test_the_line_integral_is_the_log_density():
    def score(x):
        return torch.func.grad(lambda x: target.log_prob(x).sum())(x)

    target, centre = blobs(0.5), torch.tensor([0.2, -0.1])
    model, points = ScoreModel(score, 2, centre=centre), target.sample((50,))
    expected = target.log_prob(centre) - target.log_prob(points)
    torch.testing.assert_close(model.energy(points), expected, atol=1e-4, rtol=0)
    assert model.mismatch(points.numpy()) < 1e-3


@pytest.mark.parametrize(
    "score",
    [lambda x: x.flip(1) * torch.tensor([1, -1]) - x, lambda x: -x.numpy(force=True)],
    ids=["whirl", "numpy"],
)
def test_a_score_that_torch_cannot_integrate_warns(score):
    with pytest.warns(SamplingWarning, match="annealed_langevin follows it"):
        ScoreModel(score, 2)


def normal_score(x, level):
    return (2 - x) / (0.25 + level**2)


def test_annealing_weighs_modes_that_one_level_cannot():
    start = diffusion.HIGHEST * torch.randn(2000, 2)
    annealed = annealed_langevin(diffusion.truth, start, diffusion.levels())
    assert_mean(nearest_blob(annealed)[None], WEIGHTS)
    cold = annealed_langevin(diffusion.truth, start, [diffusion.LOWEST], num_steps=200)
    with pytest.raises(Biased):
        assert_mean(nearest_blob(cold)[None], WEIGHTS)


def test_each_level_has_plain_langevins_variance_and_denoising_shrinks_the_last():
    options = {"step_size": 0.5, "keep_levels": True, "denoise": True}
    first, last = annealed_langevin(normal_score, torch.zeros(20_000), [2.0, 0.5], **options)
    assert_moments(first[None], 2.0, math.sqrt(4.25 / (1 - 0.5 * 4 / 4.25 / 2)))
    assert_moments(last[None], 2.0, math.sqrt(0.5 / (1 - 0.5 * 0.25 / 0.5 / 2)) / 2)


@pytest.mark.parametrize("form", [np.array, pd.DataFrame, list, torch.tensor])
def test_annealing_takes_any_table(form):
    points = annealed_langevin(normal_score, form([[0, 1], [2, 3]]), np.array([1, 1]), num_steps=1)
    assert points.shape == (2, 2) and points.dtype == torch.float32


def anneal(score=normal_score, start=(0.0, 1.0), levels=(1.0,), **options):
    return annealed_langevin(score, start, levels, **options)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: EnergyModel(Bowl, 2), "energy must be a torch module or a function"),
        (lambda: EnergyModel(Bowl(), (2, 0)), "shape must be an integer"),
        (lambda: EnergyModel(torch.square, 2)(), "one number for each row"),
        (lambda: ScoreModel(lambda x: x.sum(1), 2), "a gradient for each row"),
        (lambda: ScoreModel(torch.neg, 2, centre=[0, 0, 0]), "centre must be"),
        (lambda: anneal(levels=[0.1, 1.0]), "decreasing"),
        (lambda: anneal(levels=0.1), "decreasing"),
        (lambda: anneal(levels=[1.0, 0.0]), "positive"),
        (lambda: anneal(start=[math.nan]), "start holds NaN"),
        (lambda: anneal(start=5), "one point in each row"),
        (lambda: anneal(step_size=2), "below 2"),
        (lambda: anneal(lambda x, level: 1e6 * x), "not finite at the noise level 1"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
