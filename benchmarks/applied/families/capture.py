"""Capture-recapture, with presence summed out of data padded with zeros."""

from benchmarks.applied.dialects import Array, Dialect


def heterogeneous_capture(b: Dialect, caught: Array) -> None:
    """Model Mth: the chance of capture varies by occasion and by animal."""
    n_animals, n_occasions = caught.shape
    omega = b.sample("omega", b.dist.Uniform(0.0, 1.0))
    sigma = b.sample("sigma", b.dist.Uniform(0.0, 5.0))
    with b.plate("occasions", n_occasions):
        mean_p = b.sample("mean_p", b.dist.Uniform(0.0, 1.0))
    with b.plate("animals", n_animals):
        eps = sigma * b.sample("eps_raw", b.dist.Normal(0.0, 1.0))
        logits = b.xp.log(mean_p / (1 - mean_p)) + eps[:, None]
        present = b.xp.log(omega) + b.dist.Bernoulli(logits=logits).log_prob(caught).sum(-1)
        either = b.xp.logaddexp(present, b.xp.log1p(-omega))
        b.factor("y", b.xp.where(caught.sum(-1) > 0, present, either))


MODELS = {
    "Mth_data-Mth_model": heterogeneous_capture,
}
