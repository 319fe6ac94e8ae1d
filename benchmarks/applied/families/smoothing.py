"""Regressions in which both the mean and the log of the noise are smooth curves."""

from benchmarks.applied.dialects import Array, Dialect
from benchmarks.applied.families.priors import half_student_t


def sample_spline(b: Dialect, suffix: str, linear: Array, basis: Array) -> Array:
    slopes = b.sample(f"bs{suffix}", b.flat(b.constraints.real_vector, (linear.shape[1],)))
    scale = b.sample(f"sds{suffix}_1_1", half_student_t(b, 3.0, 36.0))
    with b.plate(f"knots{suffix}", basis.shape[1]):
        z = b.sample(f"zs{suffix}_1_1", b.dist.Normal(0.0, 1.0))
    return linear @ slopes + basis @ (scale * z)


def observe(b: Dialect, curve: Array, noise_curve: Array, y: Array) -> None:
    mean = b.sample("Intercept", b.dist.StudentT(3.0, -13.0, 36.0)) + curve
    log_noise = b.sample("Intercept_sigma", b.dist.StudentT(3.0, 0.0, 10.0)) + noise_curve
    with b.plate("times", len(y)):
        b.sample("Y", b.dist.Normal(mean, b.xp.exp(log_noise)), obs=y)


def splines(
    b: Dialect, linear: Array, basis: Array, noise_linear: Array, noise_basis: Array, y: Array
) -> None:
    curve = sample_spline(b, "", linear, basis)
    noise_curve = sample_spline(b, "_sigma", noise_linear, noise_basis)
    observe(b, curve, noise_curve, y)


MODELS = {
    "mcycle_splines-accel_splines": splines,
}
