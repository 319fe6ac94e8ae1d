"""Thousands of parameters: a sparse regression and a spatial field."""

from benchmarks.applied.dialects import Array, Dialect


def regularized_horseshoe(
    b: Dialect,
    intercept_scale: float,
    global_scale: float,
    slab_scale: float,
    slab_df: float,
    x: Array,
    y: Array,
) -> None:
    """Piironen and Vehtari (2017). The data set's half-t priors are half-Cauchy."""
    beta0 = b.sample("beta0", b.dist.Normal(0.0, intercept_scale))
    tau = b.sample("tau", b.dist.HalfCauchy(global_scale))
    caux = b.sample("caux", b.dist.InverseGamma(slab_df / 2, slab_df / 2))
    with b.plate("genes", x.shape[1]):
        z = b.sample("z", b.dist.Normal(0.0, 1.0))
        scale = tau * b.sample("lambda", b.dist.HalfCauchy(1.0))
    beta = z * scale / b.xp.sqrt(1 + scale**2 / (slab_scale**2 * caux))
    with b.plate("patients", len(y)):
        b.sample("y", b.dist.Bernoulli(logits=beta0 + x @ beta), obs=y)


def bym2(
    b: Dialect, area: Array, neighbour: Array, field_variance: float, exposure: Array, y: Array
) -> None:
    """Riebler et al. (2016): a blend of independent noise and an intrinsic autoregression."""
    beta0 = b.sample("beta0", b.dist.Normal(0.0, 1.0))
    sigma = b.sample("sigma", b.dist.HalfNormal(1.0))
    rho = b.sample("rho", b.dist.Beta(0.5, 0.5))
    phi = b.sample("phi", b.flat(b.constraints.real_vector, (len(y),)))
    b.factor("smoothness", -0.5 * ((phi[area] - phi[neighbour]) ** 2).sum())
    b.factor("centring", b.dist.Normal(0.0, 0.001).log_prob(phi.mean()))
    with b.plate("areas", len(y)):
        theta = b.sample("theta", b.dist.Normal(0.0, 1.0))
        effect = b.xp.sqrt(1 - rho) * theta + b.xp.sqrt(rho / field_variance) * phi
        b.sample("y", b.dist.Poisson(exposure * b.xp.exp(beta0 + sigma * effect)), obs=y)


MODELS = {
    "ovarian-logistic_regression_rhs": regularized_horseshoe,
    "traffic_accident_nyc-bym2_offset_only": bym2,
}
