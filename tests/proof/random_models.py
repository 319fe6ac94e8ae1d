"""Random Pyro models, from distributions, constraints, plates, masks, indexing and strided data."""

import random
from contextlib import ExitStack

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from torch.nn.functional import softplus


def _positive(x):
    return softplus(x) + 0.3


def _spread(x, size=3):
    return x[..., None] * torch.linspace(-1, 1, size)


#: Each takes two real tensors. No support depends on them, as Pyro's own potential would be wrong.
LATENTS = [
    lambda a, b: dist.Normal(a, _positive(b)),
    lambda a, b: dist.StudentT(1 + _positive(a), b, 1.5),
    lambda a, b: dist.Cauchy(a, _positive(b)),
    lambda a, b: dist.Laplace(a, _positive(b)),
    lambda a, b: dist.Gumbel(a, _positive(b)),
    lambda a, b: dist.LogNormal(a.tanh(), _positive(b)),
    lambda a, b: dist.Gamma(_positive(a), _positive(b)),
    lambda a, b: dist.InverseGamma(_positive(a), _positive(b)),
    lambda a, b: dist.Weibull(_positive(a), _positive(b.tanh())),
    lambda a, b: dist.HalfCauchy(_positive(a + b)),
    lambda a, b: dist.Exponential(_positive(a * b)),
    lambda a, b: dist.Beta(_positive(a), _positive(b)),
    lambda a, b: dist.Uniform(-2.0, 5.0),
    lambda a, b: dist.Pareto(2.0, _positive(a - b)),
    lambda a, b: dist.Dirichlet(_positive(_spread(a) + b[..., None])),
    lambda a, b: dist.Normal(_spread(a, 4), _positive(b)[..., None]).to_event(1),
    lambda a, b: dist.LKJCholesky(3, torch.tensor(1.5)),
    lambda a, b: dist.MultivariateNormal(
        _spread(a), torch.eye(3) + _positive(b)[..., None, None] * torch.ones(3, 3)
    ),
]
#: Each also has the greatest of the whole numbers that it can observe, or None for any real.
LIKELIHOODS = [
    (lambda a, b: dist.Normal(a, _positive(b)), None),
    (lambda a, b: dist.StudentT(3.0, a, _positive(b)), None),
    (lambda a, b: dist.Bernoulli(logits=a - b), 1),
    (lambda a, b: dist.Binomial(5, logits=a * b), 5),
    (lambda a, b: dist.Poisson(_positive(a + b)), 9),
    (lambda a, b: dist.NegativeBinomial(_positive(a), logits=b), 9),
    (lambda a, b: dist.Categorical(logits=_spread(a) + _spread(b) ** 2), 2),
]
#: Unrolled, around the width of a vector, and a loop with a remainder.
SIZES = [1, 2, 3, 7, 8, 9, 33, 70]


def random_model(seed):
    """It builds the same statements on each call, since its generators start afresh."""

    def model():
        writer = _Writer(seed)
        for index in range(writer.random.randint(1, 4)):
            writer.latent(f"latent{index}")
        for index in range(writer.random.randint(1, 3)):
            writer.observation(f"observed{index}")

    return model


class _Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.values = [self.data((3,))]

    def latent(self, name):
        with ExitStack() as stack:
            shape = self.enter_plates(stack, name)
            fn = self.random.choice(LATENTS)(self.parameter(shape), self.parameter(shape))
            self.values.append(pyro.sample(name, fn))

    def observation(self, name):
        make, most = self.random.choice(LIKELIHOODS)
        with ExitStack() as stack:
            shape = self.enter_plates(stack, name)
            fn, data = make(self.parameter(shape), self.parameter(shape)), self.data(shape)
            data = data if most is None else (most * data.abs()).round().clamp(max=most)
            handler = self.random.choice(["mask", "site mask", "scale", None])
            if handler == "mask":
                stack.enter_context(poutine.mask(mask=self.data(shape) > -0.5))
            elif handler == "scale":
                stack.enter_context(poutine.scale(scale=self.data(shape).abs() + 0.1))
            elif handler == "site mask":
                fn = fn.mask(self.parameter(shape) > 0)
            pyro.sample(name, fn, obs=data.long() if most == 2 else data)

    def enter_plates(self, stack, name):
        depth = self.random.choice([0, 1, 1, 2])
        shape = [self.random.choice(SIZES[: 8 // depth]) for _ in range(depth)]
        for axis, size in enumerate(shape):
            stack.enter_context(pyro.plate(f"{name}_{axis}", size, dim=axis - depth))
        return tuple(shape)

    def parameter(self, shape):
        """A function of an earlier value, which broadcasts to ``shape``."""
        source = self.random.choice(self.values[-2:]).flatten().clamp(-4, 4)
        size = len(source)
        rows = (self.data(shape).abs() * 97).long() % size
        ways = [
            lambda: source.mean(),
            lambda: source[self.random.randrange(-size, size)],
            lambda: source[::2].logsumexp(0),
            lambda: source[rows],
            lambda: source.flip(0).cumsum(0)[rows - size].sin(),
            lambda: source[(source[0] > self.data(shape)).long()[None] * (size - 1)][0],
            lambda: self.data((*shape, size)) @ source / size,
            lambda: torch.where(self.data(shape) > 0, source.amax(), source[rows].tanh()),
        ]
        return self.random.choice(ways)()

    def data(self, shape):
        """Dense, or a view with gaps, an offset or reversed axes."""
        count = 2 * torch.Size(shape).numel() + 1
        pool = torch.tensor([self.random.gauss(0, 1) for _ in range(count)])
        view = self.random.choice([pool[: count // 2], pool[1::2], pool[count // 2 + 1 :]])
        if self.random.random() < 0.5:
            return view.view(shape)
        return view.view(shape[::-1]).permute(tuple(reversed(range(len(shape)))))
