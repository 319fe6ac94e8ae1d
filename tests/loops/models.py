"""Models that are written once, and run by `scan` or by a Python loop."""

import pyro
import pyro.distributions as dist
import torch

from pyro_samplers.chains.evaluation import Evaluator
from pyro_samplers.compiler import compile_function
from pyro_samplers.target import ModelTarget


def unrolled(f, init, xs=None, length=None, reverse=False):
    """A Python loop over one tensor, with a site for each statement and step."""
    carry, ys = init, {}
    steps = range(length or len(xs))
    for t in reversed(steps) if reverse else steps:
        with pyro.poutine.messenger.Messenger() as renamer:
            renamer._pyro_sample = lambda msg, t=t: msg.update(name=f"{msg['name']}@{t}")
            carry, ys[t] = f(carry, None if xs is None else xs[t])
    return carry, None if ys[0] is None else torch.stack([ys[t] for t in steps])


def smoothing(loop, y):
    """The carry has a gradient, the body closes over latents, and one depends on another."""
    rate = pyro.sample("rate", dist.Beta(2.0, 2.0))
    noise = pyro.sample("noise", dist.LogNormal(0.0, 0.3))
    pull = rate * noise

    def step(carry, y):
        level, trend = carry
        pyro.sample("y", dist.Normal(level + trend, noise), obs=y)
        return (level + rate * (y - level), 0.5 * trend + 0.1 * (pull * (y - level)).tanh()), level

    (level, _), levels = loop(step, (noise, torch.zeros(())), y)
    pyro.factor("ends", -(level**2) - levels.square().mean())


def coupled(loop, y, reverse=False):
    """Each of two latents depends on the other's past, and the data come before both."""
    scale = pyro.sample("scale", dist.LogNormal(0.0, 0.3))

    def step(carry, y):
        a, b = carry["a"], carry["b"]
        pyro.sample("y", dist.Normal(a.sum(), b), obs=y)
        with pyro.plate("pair", 2):
            new_a = pyro.sample("a", dist.Normal(0.5 * a + b.log(), scale))
        with pyro.poutine.scale(scale=0.5):
            new_b = pyro.sample("b", dist.Gamma(3.0, 2 + a.square().sum()))
        pyro.deterministic("total", new_a.sum() + new_b)
        pyro.factor("penalty", -0.1 * new_b)
        return {"a": new_a, "b": new_b}, None

    loop(step, {"a": torch.zeros(2), "b": torch.ones(())}, y, reverse=reverse)


def indexing(loop, y):
    """The body indexes a latent, and the carry counts."""
    shocks = pyro.sample("shocks", dist.Normal(0.0, 1.0).expand([len(y)]).to_event())

    def step(carry, y):
        t, x = carry
        x = 0.8 * x + shocks[t]
        pyro.sample("y", dist.Normal(x, 1.0), obs=y)
        return (t + 1, x), None

    loop(step, (0, 0.0), y)


def latent_rows(loop, y):
    """The inputs are latent, and the loop has no sites."""
    shocks = pyro.sample("shocks", dist.Normal(0.0, 1.0).expand([len(y), 6]).to_event())
    mix = pyro.sample("mix", dist.Normal(0.0, 0.3).expand([6, 6]).to_event())
    _, x = loop(lambda x, shock: ((0.1 * mix @ x).tanh() + shock,) * 2, torch.zeros(6), shocks)
    pyro.sample("y", dist.Normal(x.sum(1), 1.0).to_event(), obs=y)


def rebinding(loop, y):
    """By the time of the backward pass, the variable that a body closes over is another tensor."""
    rates = pyro.sample("rates", dist.Uniform(0.0, 1.0).expand([2]).to_event())
    for n, rate in enumerate(rates):
        _, x = loop(lambda x, y: (rate * x + y,) * 2, rate, y)  # noqa: B023
        pyro.factor(f"fit{n}", -x.square().mean())


def nested(loop, y):
    rate = pyro.sample("rate", dist.Uniform(0.0, 1.0))

    def outer(x, y):
        drift = y * rate
        x, _ = loop(lambda x, _: (rate * x.sin() + drift, None), x, length=3)
        pyro.sample("y", dist.Normal(x, 1.0), obs=y)
        return x, None

    loop(outer, torch.zeros(()), y)


def with_gaps(loop, y):
    rate = pyro.sample("rate", dist.Uniform(0.0, 1.0))

    def step(level, y):
        is_seen = ~y.isnan()
        pyro.sample("y", dist.Normal(level, 1.0).mask(is_seen), obs=y)
        return torch.where(is_seen, level + rate * (y.nan_to_num() - level), level), None

    loop(step, rate, y.where(torch.arange(len(y)) % 3 != 1, torch.nan))


def in_torch(model, *args):
    """The function from a position to the density and its gradient, and its target."""
    target = ModelTarget(model, args)
    return Evaluator(target, with_gradient=True), target


def natively(model, *args):
    evaluator, target = in_torch(model, *args)
    return compile_function(evaluator, (target.draw_start(),)), target
