"""What ``Langevin`` and ``NUTS`` share: divergences, and tuning that reads as Pyro's ``HMC``'s."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from pyro.infer.mcmc import ArrowheadMassMatrix
from pyro.ops.arrowhead import SymmArrowhead
from torch import Tensor

from ..chains.state import ChainState
from ..geometry import Metric
from ..target import Layout, SumsOut, listed
from ..transitions import Stats, StepSize
from .base import Kernel
from .blocks import own_part, own_sites
from .sampler import Sampler

FullMass = bool | Sequence[tuple[str, ...]] | None


class _Tuning(NamedTuple):
    """The step size and the metric that a chain ended warm-up with."""

    step_size: float | None
    metric: Metric
    layout: Layout  #: of the sites that the metric covers

    def columns(self) -> Iterator[Tensor]:
        """The columns of a square root of the inverse mass matrix."""
        index = torch.arange(self.layout.size, device=self.layout.device)
        return (self.metric.colour((index == column).double()) for column in index)

    def covariance(self, sites: Sequence[str]) -> Tensor:
        factor = torch.stack(list(self.columns()), 1)
        rows = torch.cat([factor[self.layout.spans[name]] for name in sites])
        return rows @ rows.T

    def variances(self, sites: Sequence[str]) -> Tensor:
        zeros = torch.zeros(self.layout.size, dtype=torch.float64, device=self.layout.device)
        whole = sum((column.square() for column in self.columns()), zeros)
        return torch.cat([whole[self.layout.spans[name]] for name in sites])


class Hamiltonian(Kernel):
    """A kernel whose transition has a step size and a metric."""

    needs_gradient = takes_discrete = True
    sums_out = SumsOut.TIED
    given_step_size: Any  #: the one that every chain starts from
    adapt_step_size: bool
    target_accept_prob: float
    _tolerated_divergences: float  # as a share of the transitions
    _tuning: _Tuning | None = None
    _blocks: Any = False
    _adapter: Any = None

    def concerns(self, transitions: Sequence[Any], totals: Stats) -> list[str]:
        if totals.divergences <= self._tolerated_divergences * totals.tests:
            return []
        return [
            f"{totals.divergences / totals.tests:.1%} of transitions diverged, so a narrow part of "
            "the posterior may be missed. Raise target_accept_prob, or reparameterise."
        ]

    def _first_step(self, epsilon: float) -> StepSize:
        seeking = StepSize.seeking(epsilon, self.target_accept_prob)
        return seeking if self.adapt_step_size else StepSize.fixed(epsilon)

    def _set_full_mass(self, full_mass: FullMass) -> None:
        blocks = full_mass if isinstance(full_mass, list | tuple) else ()
        if not all(isinstance(block, list | tuple) and block for block in blocks):
            raise ValueError(f"full_mass must be a bool or a list of tuples, not {full_mass!r}.")
        self.full_mass = full_mass is None or bool(full_mass)
        self._blocks = blocks or bool(full_mass)

    @property
    def step_size(self) -> Any:
        """The last chain's after a run, and until then the one that was given."""
        return self._tuning.step_size if self._tuning else self.given_step_size

    @step_size.setter
    def step_size(self, given: float | None) -> None:
        self.given_step_size, self._tuning = given, None

    @property
    def inverse_mass_matrix(self) -> dict[tuple[str, ...], Tensor]:
        """The last chain's, laid out as Pyro's is for the same ``full_mass``.

        Each block that was asked for has a matrix, and the other sites share a diagonal.
        """
        if self._tuning and isinstance(self._adapter, ArrowheadMassMatrix):
            return self.mass_matrix_adapter.inverse_mass_matrix
        return self._in_blocks(self._tuning) if self._tuning else {}

    @property
    def mass_matrix_adapter(self) -> Any:
        """If set to an ``ArrowheadMassMatrix``, it gives the last chain's mass matrix in that form.

        Warm-up makes no use of it.
        """
        if not (self._tuning and isinstance(self._adapter, ArrowheadMassMatrix)):
            return self._adapter
        blocks, adapter = self._in_blocks(self._tuning), ArrowheadMassMatrix()
        adapter.configure({sites: block.shape for sites, block in blocks.items()})
        ((sites, (top, _)),) = adapter.mass_matrix.items()
        mass = self._tuning.covariance(sites).inverse().to(self._tuning.layout.dtypes[sites[0]])
        adapter.mass_matrix = {sites: SymmArrowhead(mass[: len(top)], mass.diagonal()[len(top) :])}
        return adapter

    @mass_matrix_adapter.setter
    def mass_matrix_adapter(self, adapter: Any) -> None:
        self._adapter = adapter

    def _in_blocks(self, tuning: _Tuning) -> dict[tuple[str, ...], Tensor]:
        names = tuple(tuning.layout.shapes)
        blocks = [names] if self._blocks is True else list(map(tuple, self._blocks or ()))
        if unknown := [name for block in blocks for name in block if name not in names]:
            raise ValueError(f"full_mass names {listed(unknown)}. The sites are {listed(names)}.")
        found = {block: tuning.covariance(block) for block in blocks}
        if rest := tuple(name for name in names if not any(name in block for block in blocks)):
            found[rest] = tuning.variances(rest)
        return {block: x.to(tuning.layout.dtypes[block[0]]) for block, x in found.items()}

    def note_tuning(self, sampler: Sampler, chain: ChainState) -> None:
        plan, self._tuning = sampler.plan, None
        own = own_part(chain.transition, self, bool(plan.target.discrete))
        if hasattr(own, "metric") and not chain.warmup.schedule:
            whole = plan.target.unconstrained
            shapes = {name: whole.shapes[name] for name in own_sites(plan, plan.sites)}
            layout = Layout(shapes, whole.dtypes, whole.device)
            self._tuning = _Tuning(self.step_size_of(own), own.metric, layout)
