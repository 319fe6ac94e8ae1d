"""Time series split into trend, season and noise."""

from benchmarks.applied.dialects import Array, Dialect
from benchmarks.applied.families.priors import sample_restricted


def level_and_season(
    b: Dialect, low: float, high: float, petrol_price: Array, belt_law: Array, y: Array
) -> None:
    """A random-walk level, and monthly effects that nearly cancel over any twelve months."""
    n = len(y)
    prior = b.dist.StudentT(4.0, 0.0, 1.0).expand([3])
    sigma = sample_restricted(b, "sigma", prior, b.constraints.positive_ordered_vector)
    price_effect = b.sample("beta", b.flat(b.constraints.real))
    law_effect = b.sample("lambda", b.flat(b.constraints.real))

    seasonal = b.sample("seasonal", b.flat(b.constraints.real_vector, (n,)))
    yearly = seasonal[b.xp.arange(n - 11)[:, None] + b.xp.arange(12)].sum(-1)
    b.factor("season_drift", b.dist.Normal(0.0, sigma[0]).log_prob(yearly).sum())

    level = b.sample("mu", b.dist.Uniform(low, high).expand([n]).to_event(1))
    b.factor("level_drift", b.dist.Normal(level[:-1], sigma[1]).log_prob(level[1:]).sum())

    mean = level + seasonal + price_effect * petrol_price + law_effect * belt_law
    with b.plate("months", n):
        b.sample("y", b.dist.Normal(mean, sigma[2]), obs=y)


MODELS = {
    "uk_drivers-state_space_stochastic_level_stochastic_seasonal": level_and_season,
}
