"""The examples' data, for peers whose environment has no torch to import the examples with."""

from collections.abc import Callable

import numpy as np

from benchmarks.width.data import Arguments


def assignments() -> Arguments:
    rng = np.random.default_rng(0)
    return (rng.normal(np.where(rng.random(1000) < 0.6, 1.5, -1.5)),)


def change_point() -> Arguments:
    return (np.random.default_rng(0).poisson(np.repeat([3.0, 1.0], [40, 72])),)


def spike_and_slab() -> Arguments:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(100, 10))
    return x, rng.normal(x @ np.pad([1.0, -0.6, 0.3, 0.2], (0, 6)))


DATA: dict[str, Callable[[], Arguments]] = {
    simulate.__name__: simulate for simulate in (assignments, change_point, spike_and_slab)
}
