"""Warm-up for minibatch gradients, which passes over the whole data as seldom as it can."""

from __future__ import annotations

from functools import partial

import numpy as np
from torch import Tensor

from ..chains.runner import Runner
from ..chains.state import ChainState
from ..compiler import scan
from ..geometry import as_numpy, as_torch
from ..transitions import Density, scalar
from ..transitions.state import ZERO
from ..transitions.stochastic import GradientEstimate, StochasticLangevin
from ..transitions.unadjusted import STEP_TIMES_CURVATURE
from .adaptation import Stage
from .constants import INITIAL_DRAWS_PER_STEP
from .explorer import start_exploring
from .modes.peaks import Optimiser
from .multistart import multistart
from .schedule import Schedule, WarmupConfig, tuning
from .windows import InitialWindows, SlowWindows, estimate_of

_MOST_PROBES = 512


def minibatch_schedule(
    config: WarmupConfig,
    chain: ChainState,
    sampled: Density | None,
    learns_metric: bool,
    learns_step: bool,
) -> Schedule:
    """Explore a fixed sample of the rows, correct that on all of them, then measure the noise.

    Args:
        sampled: The density on that sample, scaled up. None if the data are no larger.
    """
    steps, whole = config.steps, config.density
    length = max(min(steps, 24 + min(len(chain.state.position), 150)), 12)
    slow: list[Stage] = [SlowWindows((length, max(3 * length, steps // 3)))]
    if sampled is not None:
        slow = [SlowWindows((length,)), partial(_to_all_rows, whole=whole), SlowWindows((length,))]
    return (
        partial(start_exploring, density=sampled or whole),
        InitialWindows(INITIAL_DRAWS_PER_STEP * steps),
        partial(multistart, starts=config.starts),
        *slow,
        partial(_adopt_estimate, sgld=chain.transition, learns_metric=learns_metric),
        *[partial(_choose_step_size, learns_metric=learns_metric)] * learns_step,
        *tuning(config, uses_gradient=True),
        lambda runner, chain: chain._replace(state=whole(chain.state.position)),
    )


def _to_all_rows(runner: Runner, chain: ChainState, whole: Density) -> ChainState:
    """The sample's posterior has about the right shape, but lies many of its widths away."""
    position, optimiser = chain.state.position, Optimiser.of(runner, chain)
    peaks = optimiser._replace(density=whole).maximise(position.numpy(force=True)[None], 200)
    state = whole(position.new_tensor(peaks.positions[0]))
    chain = chain._replace(transition=chain.transition._replace(density=whole), state=state)
    return chain.noting(explorer=chain.warmup.explorer._replace(density=whole))


def _adopt_estimate(
    runner: Runner, chain: ChainState, sgld: StochasticLangevin, learns_metric: bool
) -> ChainState:
    fit, position = estimate_of(chain), chain.state.position
    if sgld.estimate.anchor is not None:
        centre = chain.warmup.explorer.density(position.new_tensor(fit.centre()))
        anchor = centre if centre.log_density > fit.log_densities.min() else chain.state
        sgld = sgld._replace(estimate=sgld.estimate._replace(anchor=anchor))
    if learns_metric:
        sgld = sgld._replace(metric=as_torch(fit.metric, position.device))
    return chain._replace(transition=sgld).noting(other_modes=())  # weighing needs all the rows


def _choose_step_size(runner: Runner, chain: ChainState, learns_metric: bool) -> ChainState:
    """Go by curvature plus noise, each in its worst direction. Variances grow by h/2 times that."""
    sgld, fit = chain.transition, estimate_of(chain)
    metric = as_numpy(sgld.metric)
    curvature = fit._replace(metric=metric).stiffest()
    curvature = max(curvature, 1.0) if learns_metric else curvature
    if sgld.estimate.plates:
        probes = min(max(chain.warmup.steps, 32), _MOST_PROBES)
        rows = np.arange(probes) % len(fit.positions)
        positions = chain.state.position.new_tensor(fit.positions[rows])
        gradients = runner.call(_gradients_at, sgld.estimate, positions).numpy(force=True)
        noise = np.nan_to_num(metric.whiten_gradient(gradients - fit.gradients[rows]))
        curvature += np.linalg.norm(noise, 2) ** 2 / probes
    step_size = STEP_TIMES_CURVATURE / (curvature if 0 < curvature < np.inf else 1.0)
    return chain._replace(transition=sgld._replace(step_size=scalar(step_size)))


def _gradients_at(estimate: GradientEstimate, positions: Tensor) -> Tensor:
    def probe(row: Tensor) -> tuple[Tensor, Tensor]:
        return row + 1, estimate(positions[row.long()[None]][0]).gradient

    return scan(scalar(len(positions)), len(positions), probe, ZERO)[1]
