"""Priors that Pyro and NumPyro do not both offer by name."""

from typing import Any

from benchmarks.applied.dialects import Array, Dialect


def half_student_t(b: Dialect, df: float, scale: float) -> Any:
    return b.dist.FoldedDistribution(b.dist.StudentT(df, 0.0, scale))


def sample_restricted(b: Dialect, name: str, prior: Any, constraint: Any) -> Array:
    """Sample a vector whose entries follow ``prior``, cut down to ``constraint``."""
    value = b.sample(name, b.flat(constraint, prior.batch_shape))
    b.factor(f"{name}_prior", prior.log_prob(value).sum())
    return value
