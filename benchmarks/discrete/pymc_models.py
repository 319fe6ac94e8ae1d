"""The discrete examples in PyMC, with the same latent sites."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from numpy import ndarray

from benchmarks.discrete.data import DATA


def assignments(y: ndarray) -> None:
    weights = pm.Dirichlet("weights", np.ones(2))
    lower, gap = pm.Normal("lower", 0.0, 5.0), pm.HalfNormal("gap", 5.0)
    component = pm.Categorical("component", weights, shape=len(y))
    pm.Normal("y", pt.stack([lower, lower + gap])[component], 1.0, observed=y)


def change_point(counts: ndarray) -> None:
    change = pm.DiscreteUniform("change", 0, len(counts) - 1)
    early, late = pm.Exponential("early", 1.0), pm.Exponential("late", 1.0)
    pm.Poisson("counts", pt.where(np.arange(len(counts)) < change, early, late), observed=counts)


def spike_and_slab(x: ndarray, y: ndarray) -> None:
    sigma = pm.HalfNormal("sigma", 2.0)
    included = pm.Bernoulli("included", 0.3, shape=x.shape[1])
    slab = pm.Normal("slab", 0.0, 1.0, shape=x.shape[1])
    pm.Normal("y", pt.dot(x, included * slab), sigma, observed=y)


def build(name: str) -> pm.Model:
    with pm.Model() as model:
        globals()[name](*DATA[name]())
    return model
