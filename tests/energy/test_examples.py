"""Each generative example is trained, sampled, and held to its truth.

Draws are held to the trained model within Monte Carlo error. How near that model is to the data
depends on its training, so there it must beat a stated rival.
"""

import math

import pyro.distributions as dist
import pytest
import torch
from scipy.stats import chi2

from models.generative import autoregressive, diffusion, ebm, flow, gan, mdp, vae
from models.generative.common import CENTRES, WEIGHTS, blobs, nearest_blob, total_variation
from tests.checks import MAX_STANDARD_ERRORS, Biased, assert_mean, assert_moments

pytestmark = pytest.mark.filterwarnings("error::pyro_samplers.SamplingWarning")


def assert_follows(draws, points, probabilities):
    mean = probabilities @ points
    assert_moments(draws[None], mean, (probabilities @ (points - mean).square()).sqrt())


def assert_follows_in_the_plane(draws, points, probabilities):
    assert_follows(draws, points, probabilities)
    assert_mean(nearest_blob(draws)[None], probabilities @ nearest_blob(points))


def test_the_energys_density_matches_the_datas_and_its_draws_match_it():
    energy, _ = ebm.train()
    points, learned = ebm.truth(energy)
    assert_follows_in_the_plane(ebm.sample(energy), points, learned)
    log_density = blobs(ebm.SPREAD).log_prob(points)
    # The rivals are the true energy at temperatures that are off by a third.
    errors = [
        total_variation(p, log_density.softmax(0))
        for p in (learned, (log_density * 4 / 3).softmax(0), (log_density * 3 / 4).softmax(0))
    ]
    assert errors[0] < min(errors[1:])


def test_the_vaes_posterior_and_evidence_are_exact_though_its_encoder_is_not():
    model, x = vae.train(), torch.tensor(vae.POINT)
    truth, particles = vae.truth(model, x), vae.evidence(model, x)
    exact = truth.z, truth.density / truth.density.sum()
    assert_follows(vae.posterior(model, x), *exact)
    with pytest.raises(Biased):
        assert_follows(model.encode(x).sample((100_000,)), *exact)
    margin = MAX_STANDARD_ERRORS * particles.log_evidence_se
    assert abs(particles.log_evidence - truth.log_evidence) < margin
    assert particles.log_evidence - margin > truth.elbo
    points = vae.data(200)
    gaussian = dist.MultivariateNormal(points.mean(0), points.T.cov())
    z = model.encode(points).sample()
    elbo = model.log_joint(z, points) - model.encode(points).log_prob(z)
    assert elbo.mean() > gaussian.log_prob(points).mean()


def test_the_flow_is_learned_and_the_test_makes_it_exact():
    mcmc = flow.sample()
    x = mcmc.get_samples(group_by_chain=True)["x"]
    assert_mean(nearest_blob(x), WEIGHTS)
    assert_moments(x - nearest_blob(x) @ torch.tensor(CENTRES), 0.0, flow.SPREAD)
    # The rival is the Gaussian with the data's mean and covariance.
    target = blobs(flow.SPREAD)
    gaussian = dist.MultivariateNormal(target.mean, x[0].T.cov())
    proposed, current = (
        target.log_prob(y) - gaussian.log_prob(y) for y in (gaussian.sample(x.shape[:2]), x)
    )
    rival = (proposed - current).clamp(max=0).exp().mean()
    assert 2 * rival < mcmc.diagnostics()["acceptance rate"]["chain 0"] < 1


def test_diffusion_recovers_the_weights_and_the_widths():
    x = diffusion.sample(diffusion.train())[None]
    assert_mean(nearest_blob(x), WEIGHTS)
    offsets = x - nearest_blob(x) @ torch.tensor(CENTRES)
    assert_moments(offsets, 0.0, math.hypot(diffusion.SPREAD, diffusion.LOWEST))


def test_the_discriminator_brings_the_gans_samples_closer_to_the_data():
    model = gan.train()
    guided = gan.sample(model)
    assert_follows_in_the_plane(guided, *gan.truth(model))
    own = model.generate(torch.randn_like(guided))
    assert gan.distance_to_data(guided) < gan.distance_to_data(own) / 2


def test_the_autoregressive_model_draws_forward_and_fills_gaps():
    model, known = autoregressive.train(), (0, None, None, None, None, 1, 1, None)
    sequences, probabilities = autoregressive.truth(model)

    def features(x):
        return torch.cat([x, (x[:, 2:] == x[:, :-2]).to(x)], 1)

    assert probabilities @ features(sequences)[:, -6:].mean(1) == pytest.approx(0.1, abs=0.02)
    assert model.log_prob(sequences).exp().sum() == pytest.approx(1, abs=1e-5)
    assert_mean(features(autoregressive.sample(model))[None], probabilities @ features(sequences))
    filled, gaps = autoregressive.fill(model, known), [1, 2, 3, 4, 7]
    sequences, probabilities = autoregressive.truth(model, known)
    assert_mean(filled[None, :, gaps], probabilities @ sequences[:, gaps])
    assert (filled[:, [0, 5, 6]] == torch.tensor([0, 1, 1])).all()


def test_trajectories_give_the_policy_and_values_of_soft_value_iteration():
    moves = mdp.sample()
    (policy, values), (true_policy, true_values) = mdp.train(moves), mdp.truth()
    cells = torch.nn.functional.one_hot(mdp.cells(moves)[:, :-1], len(mdp.NEXT))
    visits, common = cells.sum(0), cells.sum(0) >= 500
    surprises = torch.nn.functional.one_hot(moves)[:, :, None] - true_policy
    assert_mean((cells[..., None] * surprises)[None, :, common], 0.0)
    # A value falls short by the KL divergence of the counted policy from there on. That of one
    # choice, seen n times, is χ²(3) / 2n, and draws are thinned to be worth at least half.
    rare = 1e-6 / common.sum().item()
    divergence = torch.xlogy(policy, policy / true_policy).sum(-1)
    assert (divergence * visits)[common].max() < chi2.isf(rare, 3)
    choices = 3 * (visits > 0).sum().item()
    shortfall = (true_values - values) * visits
    assert -0.1 < shortfall[common].min() and shortfall[common].max() < chi2.isf(rare, choices)
