"""A binomial regression with centred random effects."""

from benchmarks.applied.dialects import Array, Dialect


def seeds(b: Dialect, variety: Array, extract: Array, sown: Array, germinated: Array) -> None:
    alpha0 = b.sample("alpha0", b.dist.Normal(0.0, 1000.0))
    alpha1 = b.sample("alpha1", b.dist.Normal(0.0, 1000.0))
    alpha2 = b.sample("alpha2", b.dist.Normal(0.0, 1000.0))
    alpha12 = b.sample("alpha12", b.dist.Normal(0.0, 1000.0))
    tau = b.sample("tau", b.dist.Gamma(0.001, 0.001))
    fixed = alpha0 + alpha1 * variety + alpha2 * extract + alpha12 * variety * extract
    with b.plate("dishes", len(sown)):
        dish = b.sample("b", b.dist.Normal(0.0, tau**-0.5))
        b.sample("n", b.dist.Binomial(sown, logits=fixed + dish), obs=germinated)


MODELS = {
    "seeds_data-seeds_model": seeds,
}
