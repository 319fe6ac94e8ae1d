"""The large models in Pyro: ``model, args = build("logistic")``."""

from collections.abc import Callable

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from benchmarks.width.data import HIDDEN_UNITS, SIMULATORS


def logistic(x: Tensor, y: Tensor) -> None:
    intercept = pyro.sample("intercept", dist.Normal(0.0, 2.5))
    beta = pyro.sample("beta", dist.Normal(0.0, 1.0).expand([x.shape[1]]).to_event(1))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Bernoulli(logits=intercept + x @ beta), obs=y)


def hierarchical(group: Tensor, x: Tensor, y: Tensor) -> None:
    mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
    tau = pyro.sample("tau", dist.HalfNormal(1.0))
    slope = pyro.sample("slope", dist.Normal(0.0, 5.0))
    sigma = pyro.sample("sigma", dist.HalfNormal(1.0))
    with pyro.plate("groups", int(group.max()) + 1):
        effect = pyro.sample("effect", dist.Normal(mu, tau))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(effect[group] + slope * x, sigma), obs=y)


def stochastic_volatility(returns: Tensor) -> None:
    """The log variance is a random walk, written in its standardised steps."""
    start = pyro.sample("start", dist.Normal(0.0, 2.0))
    step_scale = pyro.sample("step_scale", dist.Exponential(20.0))
    steps = pyro.sample("steps", dist.Normal(0.0, 1.0).expand([len(returns)]).to_event(1))
    log_variance = start + step_scale * steps.cumsum(0)
    with pyro.plate("time", len(returns)):
        pyro.sample("returns", dist.Normal(0.0, (log_variance / 2).exp()), obs=returns)


def item_response(correct: Tensor) -> None:
    """The two-parameter logistic model."""
    people = pyro.plate("people", correct.shape[0], dim=-2)
    items = pyro.plate("items", correct.shape[1], dim=-1)
    with people:
        ability = pyro.sample("ability", dist.Normal(0.0, 1.0))
    with items:
        difficulty = pyro.sample("difficulty", dist.Normal(0.0, 1.0))
        discrimination = pyro.sample("discrimination", dist.LogNormal(0.0, 0.5))
    with people, items:
        logits = discrimination * (ability - difficulty)
        pyro.sample("correct", dist.Bernoulli(logits=logits), obs=correct)


def gaussian_process(x: Tensor, y: Tensor) -> None:
    amplitude = pyro.sample("amplitude", dist.LogNormal(0.0, 1.0))
    length = pyro.sample("length", dist.LogNormal(0.0, 1.0))
    noise = pyro.sample("noise", dist.LogNormal(-1.0, 1.0))
    kernel = amplitude**2 * torch.exp(-0.5 * ((x[:, None] - x) / length) ** 2)
    covariance = kernel + (noise**2 + 1e-6) * torch.eye(len(x))
    pyro.sample("y", dist.MultivariateNormal(torch.zeros(len(x)), covariance), obs=y)


def neural_network(x: Tensor, y: Tensor) -> None:
    def weights(name: str, *shape: int) -> Tensor:
        return pyro.sample(name, dist.Normal(0.0, 1.0).expand(shape).to_event(len(shape)))

    hidden = x @ weights("hidden_weight", x.shape[1], HIDDEN_UNITS)
    hidden = torch.tanh(hidden + weights("hidden_bias", HIDDEN_UNITS))
    mean = hidden @ weights("output_weight", HIDDEN_UNITS) + weights("output_bias")
    sigma = pyro.sample("sigma", dist.HalfNormal(1.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(mean, sigma), obs=y)


def python_loop(y: Tensor) -> None:
    """Exponential smoothing, one Python iteration for each observation."""
    level = pyro.sample("start", dist.Normal(0.0, 1.0))
    smoothing = pyro.sample("smoothing", dist.Beta(2.0, 2.0))
    sigma = pyro.sample("sigma", dist.HalfNormal(1.0))
    forecasts = []
    for observation in y:
        forecasts.append(level)
        level = level + smoothing * (observation - level)
    with pyro.plate("time", len(y)):
        pyro.sample("y", dist.Normal(torch.stack(forecasts), sigma), obs=y)


def build(name: str, **sizes: int) -> tuple[Callable[..., None], tuple[Tensor, ...]]:
    """The model and its arguments. Makes float64 the default, in which Pyro starts latents."""
    torch.set_default_dtype(torch.float64)
    return globals()[name], tuple(map(torch.tensor, SIMULATORS[name](**sizes)))
