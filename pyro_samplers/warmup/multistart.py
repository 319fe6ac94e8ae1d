"""The stage of warm-up that moves a chain to any mode that makes its own negligible."""

from __future__ import annotations

from torch import Tensor

from ..chains.compiled_model import CompiledModel
from ..chains.runner import Runner
from ..chains.state import ChainState
from . import constants
from .modes.mass import log_mass_ratio
from .modes.peaks import Optimiser
from .modes.search import find_modes, fitted_from
from .windows import estimate_of


def dispersed_starts(compiled: CompiledModel, steps: int) -> Tensor:
    """The positions that ``multistart`` needs. Only native code can make use of many."""
    many = constants.MOST_DISPERSED_CELLS // compiled.target.unconstrained.size * compiled.native
    count = max(constants.STARTS, min(many, constants.MOST_DISPERSED))
    return compiled.target.draw_dispersed(count if steps else 0)


def multistart(runner: Runner, chain: ChainState, starts: Tensor) -> ChainState:
    """Make a quick search for modes, and leave the peaks of the others in ``other_modes``."""
    if chain.warmup.explorer.is_discrete is not None:
        return _with_discrete_sites(runner, chain, starts[: constants.STARTS_WITH_DISCRETE_SITES])
    own, *others = find_modes(runner, chain, starts.numpy(force=True), is_thorough=False)
    least = own.log_mass - 2 * constants.NEGLIGIBLE_LOG_MASS
    peaks = [x.peak.positions[0] for x in others if x.log_mass > least and not x.is_neck]
    return own.chain.noting(other_modes=tuple(peaks))


def _with_discrete_sites(runner: Runner, chain: ChainState, starts: Tensor) -> ChainState:
    """Fit from the starts themselves, since an optimiser would stay with the discrete values."""
    explorer, optimiser = chain.warmup.explorer, Optimiser.of(runner, chain)
    for start in starts:
        state, fit = explorer.state_at(chain, explorer.block.take(start)), estimate_of(chain)
        if state.log_density.isfinite():
            other = fitted_from(runner, chain, state.position.numpy(force=True), False)
            # One standard deviation is about three standard errors of an estimate of mass.
            margin = constants.NEGLIGIBLE_LOG_MASS + fit.log_densities.std() + explorer.size / 4
            if log_mass_ratio(optimiser, estimate_of(other), fit) > margin:
                chain = other
    return chain
