"""Linear regressions whose coefficients vary by group."""

from benchmarks.applied.dialects import Array, Dialect


def radon_noncentered(
    b: Dialect, n_counties: int, county: Array, floor: Array, log_radon: Array
) -> None:
    mu_alpha = b.sample("mu_alpha", b.dist.Normal(0.0, 10.0))
    mu_beta = b.sample("mu_beta", b.dist.Normal(0.0, 10.0))
    sigma_alpha = b.sample("sigma_alpha", b.dist.HalfNormal(1.0))
    sigma_beta = b.sample("sigma_beta", b.dist.HalfNormal(1.0))
    sigma_y = b.sample("sigma_y", b.dist.HalfNormal(1.0))
    with b.plate("counties", n_counties):
        alpha = mu_alpha + sigma_alpha * b.sample("alpha_raw", b.dist.Normal(0.0, 1.0))
        beta = mu_beta + sigma_beta * b.sample("beta_raw", b.dist.Normal(0.0, 1.0))
    mean = alpha[county] + beta[county] * floor
    with b.plate("homes", len(log_radon)):
        b.sample("log_radon", b.dist.Normal(mean, sigma_y), obs=log_radon)


def rats(b: Dialect, n_rats: int, rat: Array, age: Array, weight: Array) -> None:
    mu_alpha = b.sample("mu_alpha", b.dist.Normal(0.0, 100.0))
    mu_beta = b.sample("mu_beta", b.dist.Normal(0.0, 100.0))
    sigma_alpha = b.sample("sigma_alpha", b.flat(b.constraints.positive))
    sigma_beta = b.sample("sigma_beta", b.flat(b.constraints.positive))
    sigma_y = b.sample("sigma_y", b.flat(b.constraints.positive))
    with b.plate("rats", n_rats):
        alpha = b.sample("alpha", b.dist.Normal(mu_alpha, sigma_alpha))
        beta = b.sample("beta", b.dist.Normal(mu_beta, sigma_beta))
    with b.plate("weighings", len(weight)):
        b.sample("y", b.dist.Normal(alpha[rat] + beta[rat] * age, sigma_y), obs=weight)


MODELS = {
    "radon_all-radon_variable_intercept_slope_noncentered": radon_noncentered,
    "rats_data-rats_model": rats,
}
