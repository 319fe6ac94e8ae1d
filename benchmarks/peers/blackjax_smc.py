"""BlackJAX's adaptive tempered SMC, moved by HMC with the particles' covariance as its metric."""

from typing import Any

import blackjax
import jax
import jax.numpy as jnp
from blackjax.smc import extend_params, resampling
from jax.scipy.stats import norm, poisson

from benchmarks import evidence
from benchmarks.plan import Job
from benchmarks.timing import Figures

# A quarter of an orbit, after which a Gaussian has forgotten its start.
STEP_SIZE, LEAPFROG_STEPS = 0.5, 3


def tempered(job: Job) -> Figures:
    jax.config.update("jax_enable_x64", True)
    x, y = map(jnp.asarray, evidence.regression(job))
    moves = 1 if x.shape[1] <= 10 else 2  # the cheaper at equal error

    def log_likelihood(slopes: jax.Array) -> jax.Array:
        if evidence.has_counts(job):
            return poisson.logpmf(y, jnp.exp(x @ slopes)).sum()
        return norm.logpdf(y, x @ slopes).sum()

    def sampler(particles: jax.Array) -> Any:
        parameters = {
            "step_size": STEP_SIZE,
            "inverse_mass_matrix": jnp.cov(particles.T),
            "num_integration_steps": LEAPFROG_STEPS,
        }
        return blackjax.adaptive_tempered_smc(
            lambda slopes: norm.logpdf(slopes, 0, evidence.PRIOR_SD).sum(),
            log_likelihood,
            blackjax.hmc.build_kernel(),
            blackjax.hmc.init,
            extend_params(parameters),
            resampling.systematic,
            target_ess=0.6,
            num_mcmc_steps=moves,
        )

    def stage(carry: Any) -> Any:
        key, state, total = carry
        key, own = jax.random.split(key)
        # The moves come before the reweighting, so they want the covariance after resampling.
        counts = resampling.systematic(own, state.weights, evidence.PARTICLES)
        state, info = sampler(state.particles[counts]).step(own, state)
        return key, state, total + info.log_likelihood_increment

    @jax.jit
    def run(key: jax.Array) -> jax.Array:
        key, first = jax.random.split(key)
        particles = evidence.PRIOR_SD * jax.random.normal(first, (evidence.PARTICLES, x.shape[1]))
        start = key, sampler(particles).init(particles), 0.0
        return jax.lax.while_loop(lambda carry: carry[1].tempering_param < 1, stage, start)[2]

    compiled = run.lower(jax.random.PRNGKey(0)).compile()
    return evidence.cost_of_evidence(job, lambda seed: float(compiled(jax.random.PRNGKey(seed))))
