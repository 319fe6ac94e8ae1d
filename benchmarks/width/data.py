"""Seeded simulators. Each returns the positional arguments of the model of the same name."""

from collections.abc import Callable

import numpy as np
from scipy.special import expit

Arguments = tuple[np.ndarray, ...]


def logistic(rows: int = 100_000, columns: int = 50) -> Arguments:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, columns))
    beta = rng.normal(size=columns) / np.sqrt(columns)
    return x, rng.binomial(1, expit(x @ beta - 0.5)).astype(float)


def hierarchical(groups: int = 1000, rows: int = 10_000) -> Arguments:
    rng = np.random.default_rng(0)
    group = rng.permutation(np.append(np.arange(groups), rng.integers(groups, size=rows - groups)))
    x = rng.normal(size=rows)
    return group, x, rng.normal(rng.normal(1.0, 0.5, size=groups)[group] + 0.7 * x, 1.0)


def stochastic_volatility(steps: int = 2500) -> Arguments:
    rng = np.random.default_rng(0)
    log_variance = -1.0 + np.cumsum(rng.normal(0.0, 0.04, size=steps))
    return (rng.normal(0.0, np.exp(log_variance / 2)),)


def item_response(items: int = 100, people: int = 500) -> Arguments:
    rng = np.random.default_rng(0)
    discrimination, difficulty = rng.lognormal(0.0, 0.3, size=items), rng.normal(size=items)
    ability = rng.normal(size=(people, 1))
    return (rng.binomial(1, expit(discrimination * (ability - difficulty))).astype(float),)


def gaussian_process(points: int = 200) -> Arguments:
    rng = np.random.default_rng(0)
    x = np.sort(rng.uniform(0.0, 10.0, size=points))
    return x, rng.normal(np.sin(x) + 0.5 * np.cos(3 * x), 0.3)


def neural_network(rows: int = 100) -> Arguments:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, 2))
    return x, rng.normal(np.sin(2 * x[:, 0]) + 0.5 * x[:, 1], 0.3)


def python_loop(steps: int = 5000) -> Arguments:
    rng = np.random.default_rng(0)
    errors = rng.normal(0.0, 0.5, size=steps)
    return (0.3 * (np.cumsum(errors) - errors) + errors,)


SIMULATORS: dict[str, Callable[..., Arguments]] = {
    "logistic": logistic,
    "hierarchical": hierarchical,
    "stochastic_volatility": stochastic_volatility,
    "item_response": item_response,
    "gaussian_process": gaussian_process,
    "neural_network": neural_network,
    "python_loop": python_loop,
}
HIDDEN_UNITS = 8
# A network's weights can be permuted and negated, so no two chains agree on them.
UNIDENTIFIED_SITES = {"hidden_weight", "hidden_bias", "output_weight"}
