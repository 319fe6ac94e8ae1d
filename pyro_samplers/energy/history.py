"""What training saw, and what to warn of in it."""

from __future__ import annotations

import math
import statistics
from dataclasses import dataclass, field

import torch
from torch import Tensor

_LEAST_ACCEPTANCE, _LEAST_JUMP_ACCEPTANCE = 0.1, 0.05
_TOLERATED_MISPLACED_MASS = 0.1


@dataclass
class TrainingHistory:
    """The record of a run of ``train_ebm``. Each list has a number for each iteration.

    Attributes:
        data_energy: The mean energy of the batch of data.
        model_energy: The mean energy of the model samples.
        acceptance: The rate at which their Langevin steps were accepted.
        jump_acceptance: The same for their jumps, or 0 if there are none.
        step_size: h after the iteration, as a geometric mean over the clusters.
        samples: The replay buffer at the end, one point in each row.
    """

    samples: Tensor = field(repr=False)
    data_energy: list[float] = field(default_factory=list, repr=False)
    model_energy: list[float] = field(default_factory=list, repr=False)
    acceptance: list[float] = field(default_factory=list, repr=False)
    jump_acceptance: list[float] = field(default_factory=list, repr=False)
    step_size: list[float] = field(default_factory=list, repr=False)

    @property
    def gap(self) -> list[float]:
        """The data's energy less the model's. It hovers about zero once training has converged."""
        return [a - b for a, b in zip(self.data_energy, self.model_energy, strict=True)]

    def __repr__(self) -> str:
        last = f", last gap {self.gap[-1]:.3g}" if self.data_energy else ""
        return f"TrainingHistory({len(self.data_energy)} iterations{last})"


class TrainingDiverged(RuntimeError):
    """The error with which ``train_ebm`` stops, before an update that it cannot trust.

    Attributes:
        history: Up to there.
    """

    history: TrainingHistory


def warnings_of(history: TrainingHistory, surpluses: list[Tensor]) -> list[str]:
    """List what to warn of, from the last tenth of the iterations.

    With jumps, ``surpluses`` hold each cluster's share of the samples less its share of the data.
    """
    count = max(len(history.acceptance) // 10, 5)
    if (rate := statistics.fmean(history.acceptance[-count:])) < _LEAST_ACCEPTANCE:
        return [
            f"Only {rate:.0%} of the Langevin steps were accepted, so the energy has learned "
            "little. Shorten step_size, or leave it to be tuned."
        ]
    gaps = history.gap[-count:]
    gap, error = statistics.fmean(gaps), statistics.pstdev(gaps) / math.sqrt(len(gaps))
    if abs(gap) > 0.1 * math.sqrt(history.samples[0].numel()) + 4 * error:
        return [
            f"Training has not converged: the energies of the data and of the model samples still "
            f"differ by {gap:.3g}. Raise num_iterations or num_steps."
        ]
    if not surpluses:
        return []
    if (rate := statistics.fmean(history.jump_acceptance[-count:])) < _LEAST_JUMP_ACCEPTANCE:
        return [
            f"Only {rate:.1%} of the jumps were accepted, so the weights of separate modes are not "
            "learned. If the data have such modes, learn a score for annealed_langevin. If not, "
            "pass jumps=False."
        ]
    late = torch.stack(surpluses[-count:])
    misplaced = float(late.mean(0).abs().sum()) / 2
    noise = float(late.std(0, correction=0).sum()) / math.sqrt(len(late))
    if misplaced > _TOLERATED_MISPLACED_MASS + noise:
        return [
            f"Training has not converged: {misplaced:.0%} of the model samples lie in other "
            "clusters than the data do. Raise num_iterations, or make the energy more flexible."
        ]
    return []
