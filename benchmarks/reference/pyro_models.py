"""Posteriors from posteriordb, written as ordinary Pyro models."""

from collections.abc import Callable, Sequence

import pyro
import pyro.distributions as dist
import torch
from pyro.distributions import constraints
from torch import Tensor
from torch.distributions import biject_to

from benchmarks.reference import database
from benchmarks.reference.database import GP_JITTER


class Flat(dist.ImproperUniform):
    """A flat prior that offers a starting point, since Pyro's MCMC set-up samples every site."""

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return biject_to(self.support)(4 * torch.rand(self.shape(torch.Size(sample_shape))) - 2)


def flat(support: constraints.Constraint, *event_shape: int) -> Flat:
    return Flat(support, (), event_shape)


def eight_schools(sigma: Tensor, y: Tensor) -> None:
    mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
    tau = pyro.sample("tau", dist.HalfCauchy(5.0))
    with pyro.plate("schools", len(y)):
        theta_trans = pyro.sample("theta_trans", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(mu + tau * theta_trans, sigma), obs=y)


def earnings(x: Tensor, y: Tensor) -> None:
    beta = pyro.sample("beta", flat(constraints.real_vector, x.shape[1]))
    sigma = pyro.sample("sigma", flat(constraints.positive))
    with pyro.plate("data", len(y)):
        pyro.sample("y", dist.Normal(x @ beta, sigma), obs=y)


def kidiq(x: Tensor, y: Tensor) -> None:
    beta = pyro.sample("beta", flat(constraints.real_vector, x.shape[1]))
    sigma = pyro.sample("sigma", dist.HalfCauchy(2.5))
    with pyro.plate("data", len(y)):
        pyro.sample("y", dist.Normal(x @ beta, sigma), obs=y)


def blr(x: Tensor, y: Tensor) -> None:
    with pyro.plate("predictors", x.shape[1]):
        beta = pyro.sample("beta", dist.Normal(0.0, 10.0))
    sigma = pyro.sample("sigma", dist.HalfNormal(10.0))
    with pyro.plate("data", len(y)):
        pyro.sample("y", dist.Normal(x @ beta, sigma), obs=y)


def diamonds(x: Tensor, y: Tensor) -> None:
    with pyro.plate("predictors", x.shape[1]):
        b = pyro.sample("b", dist.Normal(0.0, 1.0))
    intercept = pyro.sample("Intercept", dist.StudentT(3.0, 8.0, 10.0))
    sigma = pyro.sample("sigma", dist.FoldedDistribution(dist.StudentT(3.0, 0.0, 10.0)))
    with pyro.plate("data", len(y)):
        pyro.sample("y", dist.Normal(intercept + x @ b, sigma), obs=y)


def ark(lags: Tensor, y: Tensor) -> None:
    alpha = pyro.sample("alpha", dist.Normal(0.0, 10.0))
    with pyro.plate("lags", lags.shape[1]):
        beta = pyro.sample("beta", dist.Normal(0.0, 10.0))
    sigma = pyro.sample("sigma", dist.HalfCauchy(2.5))
    with pyro.plate("time", len(y)):
        pyro.sample("y", dist.Normal(alpha + lags @ beta, sigma), obs=y)


def garch11(y: Tensor, sigma1: Tensor) -> None:
    mu = pyro.sample("mu", flat(constraints.real))
    alpha0 = pyro.sample("alpha0", flat(constraints.positive))
    alpha1 = pyro.sample("alpha1", dist.Uniform(0.0, 1.0))
    # The prior is flat on the triangle alpha1 + beta1 < 1, mapped here to a square.
    beta1 = (1 - alpha1) * pyro.sample("beta1_fraction", dist.Uniform(0.0, 1.0))
    pyro.factor("jacobian", torch.log1p(-alpha1))
    variances = [sigma1**2]
    for shock in alpha0 + alpha1 * (y[:-1] - mu) ** 2:
        variances.append(shock + beta1 * variances[-1])
    with pyro.plate("time", len(y)):
        pyro.sample("y", dist.Normal(mu, torch.stack(variances).sqrt()), obs=y)


def gauss_mix(y: Tensor) -> None:
    mu = pyro.sample("mu", flat(constraints.ordered_vector, 2))
    pyro.factor("mu_prior", dist.Normal(0.0, 2.0).log_prob(mu).sum())
    with pyro.plate("components", 2):
        sigma = pyro.sample("sigma", dist.HalfNormal(2.0))
    theta = pyro.sample("theta", dist.Beta(5.0, 5.0))
    weights = dist.Categorical(torch.stack([theta, 1 - theta]))
    with pyro.plate("data", len(y)):
        pyro.sample("y", dist.MixtureSameFamily(weights, dist.Normal(mu, sigma)), obs=y)


def gp_covariance(sq_dist: Tensor, alpha: Tensor, rho: Tensor, nugget: Tensor | float) -> Tensor:
    return alpha**2 * torch.exp(-0.5 * sq_dist / rho**2) + nugget * torch.eye(len(sq_dist))


def gp_pois_regr(sq_dist: Tensor, k: Tensor) -> None:
    rho = pyro.sample("rho", dist.Gamma(25.0, 4.0))
    alpha = pyro.sample("alpha", dist.HalfNormal(2.0))
    f_tilde = pyro.sample("f_tilde", dist.Normal(0.0, 1.0).expand([len(k)]).to_event(1))
    f = torch.linalg.cholesky(gp_covariance(sq_dist, alpha, rho, GP_JITTER)) @ f_tilde
    with pyro.plate("data", len(k)):
        pyro.sample("k", dist.Poisson(f.exp()), obs=k)


def hmm_log_likelihood(transition: Tensor, log_emissions: Tensor) -> Tensor:
    """Sum out the states, up to the constant of a uniform initial distribution."""
    log_transition = transition.log()
    forward = log_emissions[0]
    for log_emission in log_emissions[1:]:
        forward = torch.logsumexp(forward[:, None] + log_transition, 0) + log_emission
    return torch.logsumexp(forward, 0)


def hmm_example(y: Tensor) -> None:
    theta1 = pyro.sample("theta1", dist.Dirichlet(torch.ones(2)))
    theta2 = pyro.sample("theta2", dist.Dirichlet(torch.ones(2)))
    mu = pyro.sample("mu", flat(constraints.positive_ordered_vector, 2))
    pyro.factor("mu_prior", dist.Normal(torch.tensor([3.0, 10.0]), 1.0).log_prob(mu).sum())
    log_emissions = dist.Normal(mu, 1.0).log_prob(y[:, None])
    pyro.factor("y", hmm_log_likelihood(torch.stack([theta1, theta2]), log_emissions))


def build(name: str) -> tuple[Callable[..., None], tuple[Tensor, ...]]:
    """The model and its arguments. Makes float64 the default, in which Pyro starts latents."""
    torch.set_default_dtype(torch.float64)
    return globals()[database.model_name(name)], tuple(map(torch.tensor, database.arguments(name)))
