"""Gibbs sampling, block by block (Geman and Geman, IEEE Trans. PAMI 6, 1984)."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, cast

import pyro.infer
import torch
from pyro.infer.mcmc.mcmc_kernel import MCMCKernel
from torch import Tensor

from .. import options
from ..chains.backend import TORCH_LOOPS, Restart
from ..compiler import NotCompilable
from ..proposals import BaseProposal, Proposal
from ..target import Sites, SumsOut, listed
from ..transitions import Composition, CustomMove, RandomScan, Stats, Transition
from ..transitions.gibbs import ConditionalDraw
from ..transitions.reparameterised import TransformedDensity
from ..transitions.state import parts_of
from ..transitions.sweep import Sweep
from ..transitions.windows import Continuous, Leap, Nearby, Whole
from ..univariate import NotLogConcave, adaptive_rejection_sample
from .base import Kernel
from .blocks import transition_for
from .langevin import Langevin
from .metropolis_hastings import MetropolisHastings
from .nuts import from_pyro
from .plan import Plan
from .sampler import build_sampler

Names = tuple[str, ...]
_WINDOW_LABELS = {
    Whole: "exact conditional",
    Nearby: "integer walk",
    Leap: "independent leap",
    Continuous: "walk",
}


class Gibbs(Kernel):
    """Update one block of sites after another, each given the rest.

    Sites in no block are assigned: finite ones are drawn from their exact conditionals, counts
    walk, and continuous ones move together by ``Langevin``, or by ``MetropolisHastings`` if there
    is no gradient. ``describe`` shows the result. ``Kernel`` describes the other arguments.

    The transition is a ``Composition`` or a ``RandomScan`` of the blocks' own, in
    ``transitions/compose.py``.
    That of a discrete block is ``Sweep``, in ``transitions/sweep.py``.

    Args:
        blocks: A dict, or a list of pairs, from a site name or a tuple of names to one of:
            a kernel of ours, as a class or an instance (Pyro's ``NUTS`` stands for ours);
            a proposal, which gets a Metropolis test;
            ``adaptive_rejection_sample``, for conditionals that are log-concave in each element;
            or a function from the dict of all sites to a draw from the block's exact conditional,
            as a dict or, for one site, a tensor.
        scan: "fixed" updates every block in order; "random" picks one for each transition.
    """

    takes_discrete = picks_sites = moves_discrete = True

    def __init__(
        self,
        model: Callable[..., Any] | None = None,
        potential_fn: Callable[..., Any] | None = None,
        *,
        blocks: Mapping[Any, Any] | Sequence[tuple[Any, Any]] = (),
        scan: str = "fixed",
        **common: Any,
    ) -> None:
        super().__init__(model, potential_fn, **common)
        self.scan = options.one_of("scan", scan, ("fixed", "random"))
        try:
            pairs = list(blocks.items() if isinstance(blocks, Mapping) else blocks or ())
            named = [(_sites(sites), given) for sites, given in pairs]
        except (TypeError, ValueError):
            raise ValueError(
                f"blocks must map site names, or tuples of them, to their updates, not {blocks!r}."
            ) from None
        self.blocks = [(sites, self._update(sites, given)) for sites, given in named]
        self.adds_moves = not self.blocks
        self.sums_out = SumsOut.NONE if self.blocks else SumsOut.MARKED

    def describe(self, *args: Any, **kwargs: Any) -> str:
        """The plan for the model with these arguments, a line for each update."""
        with torch.random.fork_rng(devices=[]):
            sampler = build_sampler(self, args, kwargs, self.given_params)
        plan, whole = sampler.plan, cast(Composition, sampler.transition)
        lines = [f"{self.scan} scan on the {plan.backend} back end"]
        if marked := plan.target.enumeration:
            lines.append(f"{listed(marked.sites)}: summed out, and drawn for each draw")
        for (sites, update), part in zip(self._assigned(plan), whole.parts, strict=True):
            lines += [_sweep_line(plan, sweep) for sweep in parts_of(part, Sweep)]
            is_swept = isinstance(update, Kernel) and not update.moves_discrete
            swept = {name for sweep in parts_of(part, Sweep) for name in _sites_of(plan, sweep)}
            if own := [name for name in sites if not (is_swept and name in swept)]:
                lines.append(f"{listed(own)}: {_label(update)}")
        return "\n".join(lines)

    def transition(self, plan: Plan) -> Transition:
        parts = tuple(_part(update, plan, sites) for sites, update in self._assigned(plan))
        return (
            Composition(parts)
            if self.scan == "fixed"
            else RandomScan.of(parts, [1] * len(parts), plan.example)
        )

    def concerns(self, transitions: Sequence[Any], totals: Stats) -> list[str]:
        if totals.divergences <= 0.002 * totals.tests:
            return []
        is_given = any(not isinstance(update, Kernel) for _, update in self.blocks)
        first = "Check the conditionals that you gave" if is_given else "Reparameterise"
        return [
            f"{totals.divergences / totals.tests:.1%} of updates diverged or drew an impossible "
            f"value. {first}, or raise a block's target_accept_prob."
        ]

    def _assigned(self, plan: Plan) -> list[tuple[Names, Any]]:
        named = [name for sites, _ in self.blocks for name in sites]
        if unknown := [name for name in named if name not in plan.sites]:
            raise ValueError(
                f"blocks names {listed(unknown)}. The latents are {listed(plan.sites)}."
            )
        rest = [name for name in plan.sites if name not in named]
        discrete = tuple(name for name in rest if name in plan.target.discrete)
        continuous = tuple(name for name in rest if name not in discrete)
        default = (Langevin if plan.with_gradient else MetropolisHastings)(
            self.model, self.potential_fn
        )
        return self.blocks + [(sites, default) for sites in (discrete, continuous) if sites]

    def _update(self, sites: Names, given: Any) -> Any:
        """A kernel, or a function."""
        maker = given.func if isinstance(given, partial) else given
        if isinstance(maker, type) and issubclass(maker, MCMCKernel):
            given = given(self.model, potential_fn=self.potential_fn)
        if isinstance(given, BaseProposal):
            return MetropolisHastings(self.model, self.potential_fn, proposal=given)
        if isinstance(given, pyro.infer.NUTS):
            return from_pyro(given)
        is_function = callable(given) and not isinstance(given, type | MCMCKernel)
        if is_function or (isinstance(given, Kernel) and given.fits_in_block):
            return given
        raise ValueError(
            f"The block {listed(sites)} cannot be updated by {given!r}. Give Langevin, "
            "MetropolisHastings, SIR, NUTS, a proposal, or a function that draws from it."
        )


def _sites(given: Any) -> Names:
    sites = (given,) if isinstance(given, str) else tuple(sorted(set(given)))
    if not sites:
        raise ValueError
    return sites


def _part(update: Any, plan: Plan, sites: Names) -> Transition:
    if isinstance(update, Kernel):
        return transition_for(update, plan, sites)
    if update is adaptive_rejection_sample:
        return _by_adaptive_rejection(plan, sites)
    return _by_function(update, plan, sites)


def _label(update: Any) -> str:
    if isinstance(update, Kernel):
        return type(update).__name__
    return "adaptive rejection" if update is adaptive_rejection_sample else "the given conditional"


def _sites_of(plan: Plan, sweep: Sweep) -> list[str]:
    columns, spans = set(sweep.block.columns.tolist()), plan.target.unconstrained.spans
    return [name for name, span in spans.items() if span.start in columns]


def _sweep_line(plan: Plan, sweep: Sweep) -> str:
    columns, sites = sweep.block.columns, _sites_of(plan, sweep)
    how = _WINDOW_LABELS[type(sweep.window)]
    how += " in non-centred coordinates" if isinstance(sweep.density, TransformedDensity) else ""
    singles = int(sweep.singles)
    shares = [f"{singles} one at a time"] if singles else []
    if sweep.groups:
        shares.insert(
            0, f"{len(columns) - singles} in {int(sweep.groups.number)} independent group(s)"
        )
    return f"{listed(sites)}: {how}, {' and '.join(shares)}"


class _GivenConditional(Proposal):
    """A user's function that draws from a conditional, in the form of a proposal."""

    symmetric = True  # it is never tested, so it needs no density

    def __init__(self, function: Callable[[Sites], Any], sites: Names) -> None:
        self.function, self.sites = function, sites

    @property
    def _label(self) -> str:
        return f"The conditional of {listed(self.sites)}"

    def sample(self, current: Sites) -> Mapping[str, Tensor]:
        drawn = self.function(current)
        if len(self.sites) == 1 and drawn is not None and not isinstance(drawn, Mapping):
            return {self.sites[0]: drawn}
        return drawn


def _by_function(function: Callable[[Sites], Any], plan: Plan, sites: Names) -> Transition:
    proposal, rule = _GivenConditional(function, sites), partial(ConditionalDraw, plan.density)
    return proposal.transition(plan.scope(rule, proposal)._replace(sites=sites))


def _by_adaptive_rejection(plan: Plan, sites: Names) -> Transition:
    """Draw each element in turn on its own scale, where its conditional must be log-concave."""
    target = plan.target
    if discrete := [name for name in sites if name in target.discrete]:
        raise ValueError(f"Adaptive rejection cannot draw the discrete {listed(discrete)}.")
    if plan.compiled.native:
        raise NotCompilable("a block draws by adaptive rejection")
    if plan.compiled.backend.calls_back:
        raise Restart(TORCH_LOOPS)

    def log_density(values: Tensor, index: int, x: float) -> float:
        values[index] = x
        state = plan.density(target.unconstrain(values))
        is_constrained = float(state.log_density - state.log_jacobian)
        return is_constrained if math.isfinite(is_constrained) else -math.inf

    def draw(values: Tensor) -> Tensor:
        values = values.clone()
        for name in sites:
            for index in range(len(values))[target.constrained.spans[name]]:
                conditional, start = partial(log_density, values, index), values[index].item()
                try:
                    values[index] = adaptive_rejection_sample(conditional, start=start)[0]
                except NotLogConcave as error:
                    raise NotLogConcave(f"The conditional of site {name!r}: {error}") from None
        return target.unconstrain(values)

    return ConditionalDraw(plan.density, CustomMove(draw, None, is_constrained=True))
