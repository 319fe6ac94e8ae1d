"""Nonlinear curves whose parameters vary by group."""

from benchmarks.applied.dialects import Array, Dialect


def dogs(b: Dialect, shocks: Array, escapes: Array, shocked: Array) -> None:
    """Each earlier shock or escape shrinks a dog's chance of a shock by a factor of its own."""
    with b.plate("factors", 2):
        mu = b.sample("mu_logit_ab", b.dist.Logistic(0.0, 1.0))
        sigma = b.sample("sigma_logit_ab", b.dist.HalfNormal(1.0))
    factor = sigma[:, None] * b.sample("L_logit_ab", b.dist.LKJCholesky(2, 2.0))
    with b.plate("dogs", len(shocked)):
        z = b.sample("z", b.dist.Normal(0.0, 1.0).expand([2]).to_event(1))
        shrink = b.sigmoid(mu + z @ factor)  # not transposed, as in posteriordb's model
        chance = shrink[:, :1] ** shocks * shrink[:, 1:] ** escapes
        b.sample("y", b.dist.Bernoulli(chance).to_event(1), obs=shocked)


MODELS = {
    "dogs-dogs_nonhierarchical": dogs,
}
