"""Differential equations."""

import math

from benchmarks.applied.dialects import Array, Dialect
from benchmarks.applied.families.priors import sample_restricted


def lotka_volterra(b: Dialect, pelts: Array) -> None:
    prior = b.dist.Normal(b.xp.asarray([1.0, 0.05] * 2), b.xp.asarray([0.5, 0.05] * 2))
    birth, predation, death, feeding = sample_restricted(b, "theta", prior, b.constraints.positive)
    with b.plate("species", 2):
        start = b.sample("z_init", b.dist.LogNormal(math.log(10), 1.0))
        sigma = b.sample("sigma", b.dist.LogNormal(-1.0, 1.0))

    # Solved for the logs, so that no step can make a population negative.
    def slope(t: Array, log_z: Array) -> Array:
        hare, lynx = b.xp.exp(log_z)
        return b.xp.stack([birth - predation * lynx, feeding * hare - death])

    log_population = b.solve(slope, b.xp.log(start), len(pelts))
    with b.plate("years", len(pelts)):
        b.sample("y", b.dist.LogNormal(log_population, sigma).to_event(1), obs=pelts)


MODELS = {
    "hudson_lynx_hare-lotka_volterra": lotka_volterra,
}
