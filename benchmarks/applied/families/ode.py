"""Differential equations, solved by the classical Runge-Kutta method with a fixed step."""

import math
from collections.abc import Callable

from benchmarks.applied.dialects import Array, Dialect
from benchmarks.applied.families.priors import sample_restricted

Slope = Callable[[Array, Array], Array]  # (time, state) -> rate of change


def solve(b: Dialect, slope: Slope, start: Array, interval: float, n: int, substeps: int) -> Array:
    """The state at the end of each of ``n`` equal intervals after time 0."""
    h = interval / substeps

    def step(z: Array, t: Array) -> Array:
        k1 = slope(t, z)
        k2 = slope(t + h / 2, z + h / 2 * k1)
        k3 = slope(t + h / 2, z + h / 2 * k2)
        k4 = slope(t + h, z + h * k3)
        return z + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4)

    return b.scan(step, start, h * b.xp.arange(n * substeps))[substeps - 1 :: substeps]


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

    log_start = b.xp.log(start)
    later = solve(b, slope, log_start, 1.0, len(pelts) - 1, substeps=4)
    log_population = b.xp.concatenate([log_start[None], later])
    with b.plate("years", len(pelts)):
        b.sample("y", b.dist.LogNormal(log_population, sigma).to_event(1), obs=pelts)


MODELS = {
    "hudson_lynx_hare-lotka_volterra": lotka_volterra,
}
