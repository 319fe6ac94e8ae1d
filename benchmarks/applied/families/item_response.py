"""Item response models: a latent ability for each person and a few parameters for each item."""

from benchmarks.applied.dialects import Array, Dialect


def two_parameter(b: Dialect, correct: Array) -> None:
    n_items, n_people = correct.shape
    sigma_theta = b.sample("sigma_theta", b.dist.HalfCauchy(2.0))
    sigma_a = b.sample("sigma_a", b.dist.HalfCauchy(2.0))
    mu_b = b.sample("mu_b", b.dist.Normal(0.0, 5.0))
    sigma_b = b.sample("sigma_b", b.dist.HalfCauchy(2.0))
    with b.plate("people", n_people):
        theta = b.sample("theta", b.dist.Normal(0.0, sigma_theta))
    with b.plate("items", n_items):
        slope = b.sample("a", b.dist.LogNormal(0.0, sigma_a))
        difficulty = b.sample("b", b.dist.Normal(mu_b, sigma_b))
        logits = slope[:, None] * (theta - difficulty[:, None])
        b.sample("y", b.dist.Bernoulli(logits=logits).to_event(1), obs=correct)


def correlated_two_parameter(
    b: Dialect, n_items: int, n_people: int, item: Array, person: Array, correct: Array
) -> None:
    with b.plate("item_parameters", 2):
        mu = b.sample("mu", b.dist.Normal(0.0, b.xp.asarray([1.0, 5.0])))
        tau = b.sample("tau", b.dist.Exponential(0.1))
    factor = tau[:, None] * b.sample("L_Omega", b.dist.LKJCholesky(2, 4.0))
    with b.plate("items", n_items):
        # A bivariate normal, as one margin and the other given it.
        log_slope = b.sample("xi1", b.dist.Normal(mu[0], factor[0, 0]))
        shift = factor[1, 0] * (log_slope - mu[0]) / factor[0, 0]
        difficulty = b.sample("xi2", b.dist.Normal(mu[1] + shift, factor[1, 1]))
    with b.plate("people", n_people):
        theta = b.sample("theta", b.dist.Normal(0.0, 1.0))
    logits = b.xp.exp(log_slope)[item] * (theta[person] - difficulty[item])
    with b.plate("answers", len(correct)):
        b.sample("y", b.dist.Bernoulli(logits=logits), obs=correct)


MODELS = {
    "irt_2pl-irt_2pl": two_parameter,
    "sat-hier_2pl": correlated_two_parameter,
}
