"""What a kernel is told of the model when it builds its transition."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

from pyro.infer.autoguide.initialization import init_to_uniform
from torch import Tensor

from ..chains.backend import Backend
from ..chains.compiled_model import CompiledModel, find_start
from ..proposals import BaseProposal, Scope
from ..proposals.combine import distribution_of
from ..proposals.discrete import default_sweeps
from ..target import ModelError, ModelTarget, PotentialTarget, SumsOut, Target, listed
from ..target.discrete.switches import Switches
from ..target.program import fit_for_autograd, trying_autograd
from ..target.starts import candidate_starts
from ..transitions import Composition, Density, Metropolis, Move, Transition
from ..transitions.independent import IndependentProposal
from ..transitions.reparameterised import Reparameterised
from ..transitions.state import parts_of
from ..warmup.multistart import dispersed_starts
from ..warmup.schedule import WarmupConfig
from .completion import Completion

Params = Mapping[str, Any]


class Posterior(NamedTuple):
    """A model that has been read, with its arguments, before it is put on a back end."""

    target: Target
    model: Any  #: None for a ``potential_fn``
    potential_fn: Any
    args: Sequence[Any]
    kwargs: Params
    #: Gives the positions at which a chain tries to start, in order, from its ``initial_params``.
    starts: Callable[[Params | None], Iterable[Tensor]]
    example: Tensor  #: a position of finite density

    @staticmethod
    @trying_autograd()
    def of(
        model: Callable[..., Any] | None,
        args: Sequence[Any],
        kwargs: Params,
        init_strategy: Callable[..., Any] = init_to_uniform,
        potential_fn: Any = None,
        initial_params: Params | None = None,
        allow_discrete: bool = True,
        sums_out: SumsOut = SumsOut.NONE,
        transforms: Params | None = None,
    ) -> Posterior:
        """Read a model. ``initial_params`` are the first chain's, if the user gave any.

        ``transforms`` map a model's sites to the scale of those.
        """
        args, kwargs = fit_for_autograd((args, kwargs))
        target: Target
        if model is None:
            target, transforms = PotentialTarget(potential_fn, initial_params), None
        else:
            target = ModelTarget(model, args, kwargs, init_strategy, allow_discrete, sums_out)
        may_widen = init_strategy is init_to_uniform
        starts = partial(candidate_starts, target, may_widen, transforms=transforms)
        example = find_start(target, starts(initial_params))
        return Posterior(target, model, potential_fn, args, kwargs, starts, example)


@dataclass(frozen=True)
class Plan:
    """A compiled model, and the part of it that a transition is to move.

    Attributes:
        density: The density to build the transition around.
        example: A position that it takes, and where it is finite.
        sites: The names of the latents to move.
    """

    posterior: Posterior
    compiled: CompiledModel
    sites: tuple[str, ...]
    example: Tensor
    density: Density
    sweeps: Callable[[], Composition]  # gives the default ones, of all the discrete sites
    switches: Callable[[], Switches | None]  # gives the sites that discrete ones shift or scale
    completed: Completion  # makes draws of a chain's values
    sweeps_spikes: bool = False  # whether sweeps take over the sites under a spike and a slab

    @staticmethod
    @trying_autograd()
    def of(posterior: Posterior, backend: Backend, needs_gradient: bool = False) -> Plan:
        """The plan for all the sites. Discrete ones are swept on a density with no gradient."""
        target, example = posterior.target, posterior.example
        compiled = CompiledModel(target, example, backend)
        sites = tuple(target.unconstrained.shapes)
        has_gradient = compiled.with_gradient is not None and not target.discrete
        uses_gradient = needs_gradient and has_gradient
        density: Density = compiled.density_and_gradient if uses_gradient else compiled.density
        sweeps = cache(partial(default_sweeps, compiled, list(target.discrete)))
        switches = cache(partial(_switches, target, example))
        completed = Completion(compiled, density)
        return Plan(posterior, compiled, sites, example, density, sweeps, switches, completed)

    @property
    def target(self) -> Target:
        """The model's sites, their layout in a position, and their device."""
        return self.compiled.target

    @property
    def backend(self) -> str:
        return self.compiled.backend.name

    @property
    def with_gradient(self) -> Density | None:
        return self.compiled.with_gradient

    def scope(self, rule: Callable[[Move], Transition], default: BaseProposal) -> Scope:
        """What a proposal is told of these sites. ``rule`` makes a transition of its move."""
        args, kwargs = self.posterior.args, self.posterior.kwargs
        return Scope(self.compiled, self.sites, rule, default, args, kwargs)

    def distribution_of(self, proposal: BaseProposal, rest: BaseProposal) -> IndependentProposal:
        """An independent proposal's sampler and density. Learned parts are yet to be fitted.

        ``rest`` is for sites that ``Blocks`` leaves out.
        """
        return distribution_of(proposal, self.scope(partial(Metropolis, self.density), rest))

    def warmup_config(self, steps: int, transition: Transition) -> WarmupConfig:
        """The configuration of one chain's warm-up, with starts of its own."""
        sweeps = self.sweeps() if 0 < len(self.target.discrete) < len(self.sites) else None
        standardised = [
            x for x in parts_of(transition, Reparameterised) if isinstance(x.inner, Composition)
        ]
        if sweeps and standardised:
            sweeps = Composition((sweeps, *standardised))
        starts = dispersed_starts(self.compiled, steps)
        return WarmupConfig(self.compiled, steps, self.density, sweeps, starts)

    def require_gradient(self, user: str) -> Density:
        """The density with its gradient, or an error that says why ``user`` cannot have it."""
        if fault := self.compiled.why_no_gradient:
            sites = self.compiled.sites_lacking_gradient()
            raise ModelError(
                f"{user} needs the gradient of the log density. {fault} "
                + (f"Follow {listed(sites)} through the model. " if sites else "")
                + "MetropolisHastings and SIR need none."
            )
        return self.compiled.density_and_gradient


def _switches(target: Target, example: Tensor) -> Switches | None:
    is_mixed = 0 < len(target.discrete) < len(target.unconstrained.shapes)
    return Switches(target, example) if is_mixed and isinstance(target, ModelTarget) else None
