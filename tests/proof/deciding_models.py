"""Random Pyro models that decide: ties in thresholds and roundings of discrete latents.

They mix float32 with float64, and have distributions and constraints of a user's own. Some also
take a latent into Python, or draw random numbers.
"""

import random

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.distributions import constraints

VALUES = 12  # of each discrete latent

#: From a whole number and a table of tenths, in one dtype, to a float that often ties with others.
QUANTITIES = [
    lambda k, tenths: k / 10,
    lambda k, tenths: k * 0.1,
    lambda k, tenths: tenths[k.long()],
    lambda k, tenths: tenths.flip(0)[k.long()].double(),
    lambda k, tenths: k.to(tenths) / 3 * 0.3,
    lambda k, tenths: 1.1 - k * tenths[1],
    lambda k, tenths: (k.to(tenths) * k / 100).sqrt(),
    lambda k, tenths: (k + tenths[:3]).float()[2] / 10 - 0.02,
    lambda k, tenths: (k + 1).to(tenths).log2() / 10,
    lambda k, tenths: (k.to(tenths) / 4).exp2() / 10,
    lambda k, tenths: (10 ** k.to(tenths)).log10() / 10,
    lambda k, tenths: (tenths[1] * (torch.arange(VALUES) < k)).cumsum(0)[-1],
    lambda k, tenths: torch.where(k > 5, tenths[7], k * 7 / 70),
]
#: From two such floats and a table, to a number that a wrong last bit would change.
DECISIONS = [
    lambda a, b, tenths: a >= 0.7,
    lambda a, b, tenths: a <= 0.3,
    lambda a, b, tenths: a == b,
    lambda a, b, tenths: a + b > 0.9,
    lambda a, b, tenths: (tenths < a).sum(),
    lambda a, b, tenths: torch.where(tenths <= a, 1.0, -0.5).sum(),
    lambda a, b, tenths: (a * 90).floor(),
    lambda a, b, tenths: (a / 0.1).ceil(),
    lambda a, b, tenths: (a * 5).round(),
    lambda a, b, tenths: (a * 10).long(),
    lambda a, b, tenths: 10 * (a % 0.2),
    lambda a, b, tenths: a // 0.1,
    lambda a, b, tenths: (a - b).sign(),
    lambda a, b, tenths: torch.bucketize(a, tenths),
    lambda a, b, tenths: (tenths + 0.05 - a).abs().argmin(),
    lambda a, b, tenths: (a * 80 + 8).log2().floor(),
]
#: From a whole number to a float, by way of Python.
CONTAINERS = [
    lambda k: [0.1 * i * i for i in range(VALUES)][k.long()],
    lambda k: {i: -0.3 * i for i in range(VALUES)}[int(k)],
    lambda k: torch.linspace(0, 3, VALUES)[torch.LongTensor([k.long()])][0],
    lambda k: torch.BoolTensor([k > 4])[0],
    lambda k: np.arange(VALUES)[k.long()] / 2,
    lambda k: sum(0.25 for _ in range(k.long())),
    lambda k: 2.0 * (k in (1, 4, 9)),
    lambda k: len(f"{k:.0f}"),
]
#: Each is so seldom true that no two calls are likely to differ.
CHANCES = [
    lambda k: np.random.rand() < 1e-6,
    lambda k: random.random() < 1e-6,
    lambda k: torch.rand(()) < 1e-6 * k,
    lambda k: dist.Binomial(20, 0.01 + k / 100).sample() == 20,
    lambda k: torch.nn.functional.dropout(1.0 + k, 1e-6) == 0,
]


class Below(constraints.Constraint):
    def __init__(self, top):
        self.top = top

    def check(self, value):
        return value < self.top


class Ramp(dist.TorchDistribution):
    """Its formula is finite beyond ``top``, and for a negative ``rate`` too."""

    arg_constraints = {"rate": constraints.positive}

    def __init__(self, top, rate):
        self.top, self.rate = top, rate
        super().__init__(validate_args=False)

    @property
    def support(self):
        return Below(self.top)

    def log_prob(self, value):
        return self.rate.abs().log() + self.rate * (value - self.top)


class NoMultipleOf(constraints.integer_interval):
    def __init__(self, divisor):
        self.divisor = divisor
        super().__init__(0, VALUES - 1)

    def check(self, value):
        return super().check(value) & (value % self.divisor != 0)


class Gapped(dist.Binomial):
    support = NoMultipleOf(5)


COUNTS = [
    lambda p: dist.Categorical(logits=p * torch.linspace(-1, 1, VALUES)),
    lambda p: dist.Binomial(VALUES - 1, p),
    lambda p: dist.BetaBinomial(p + 1, p + 2, VALUES - 1),
    lambda p: Gapped(VALUES - 1, p, validate_args=False),
]


def deciding_model(seed, extras=()):
    """One of ``extras``, if there are any, is applied to a discrete latent."""

    def model():
        choose = random.Random(seed).choice

        def dtype():
            return choose([torch.float32, torch.float64])

        def tenths():
            return torch.tensor([i / 10 for i in range(VALUES)], dtype=dtype())

        x = pyro.sample("x", dist.Normal(torch.tensor(0.0, dtype=dtype()), 1.0))
        counts = [
            pyro.sample(name, choose(COUNTS)(torch.tensor(0.4, dtype=dtype()))) for name in "jk"
        ]
        for index in range(4):
            a, b = (choose(QUANTITIES)(choose(counts), tenths()) for _ in range(2))
            pyro.factor(f"decision{index}", (2 + x.tanh()) * choose(DECISIONS)(a, b, tenths()))
        if choose([True, False]):
            top = choose(QUANTITIES)(choose(counts), tenths())
            pyro.sample("y", Ramp(top, x + 1.5), obs=tenths()[choose([1, 2, 3])])
        if extras:
            pyro.factor("extra", x * extras[seed % len(extras)](choose(counts)))

    return model
