"""Compare a compiled function with the torch function that it was recorded from."""

import math

import numpy as np
import torch
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st

from pyro_samplers.compiler import compile_function

# Empty, unrolled, short of a vector, whole vectors, and vectors with a tail.
LENGTHS = [0, 1, 2, 3, 4, 5, 7, 8, 9, 16, 19, 70]


def examples(count):
    return settings(
        max_examples=count,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.explicit, Phase.generate],
        suppress_health_check=list(HealthCheck),
    )


def shapes(min_dims=0, max_dims=3, min_length=0):
    lengths = st.sampled_from([n for n in LENGTHS if n >= min_length])
    drawn = st.lists(lengths, min_size=min_dims, max_size=max_dims)
    return drawn.map(tuple).filter(lambda shape: math.prod(shape) <= 3000)


def normals(*shape, seed=0):
    """From NumPy, so that a recording takes them for data."""
    return torch.tensor(np.random.default_rng(seed).standard_normal(shape))


def named(namespace, names):
    return {name: getattr(namespace, name) for name in names.split()}


def as_tuple(outputs):
    return tuple(outputs) if isinstance(outputs, tuple | list) else (outputs,)


def with_gradients(function):
    """The outputs, and then the gradients of a fixed combination of them."""

    def differentiated(*args):
        args = [x.detach().requires_grad_(x.is_floating_point()) for x in args]
        outputs = as_tuple(function(*args))
        terms = [(y * normals(*y.shape, seed=9)).sum() for y in outputs if y.requires_grad]
        inputs = [x for x in args if x.requires_grad]
        gradients = torch.autograd.grad(sum(terms), inputs, materialize_grads=True) if terms else ()
        return (*[y.detach() for y in outputs], *gradients)

    return differentiated


def assert_same(actual, expected, tolerance=1e-10):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def assert_agrees(function, *shapes, gradients=True):
    """Record at one point and compare at another, so that a frozen value shows."""
    recorded, other = (
        tuple(normals(*shape, seed=start + i) for i, shape in enumerate(shapes))
        for start in (100, 200)
    )
    function = with_gradients(function) if gradients else function
    assert_same(compile_function(function, recorded)(*other), function(*other))
