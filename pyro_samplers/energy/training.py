"""Maximum likelihood for an energy-based model."""

from __future__ import annotations

import math
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR
from tqdm.auto import tqdm

from .. import options
from ..diagnostics.warning import warn
from .clusters import Clusters
from .data import batches, first_batches
from .history import TrainingDiverged, TrainingHistory, warnings_of
from .networks import energies
from .sampler import ReplayBuffer

_LEARNING_RATE = 0.05
_FURTHEST = 1e5  # standard deviations of the data
_MOST_CLUSTERED_ROWS, _MOST_CLUSTERED_CELLS = 4096, 2**23


def train_ebm(
    energy: nn.Module,
    data: Any,
    *,
    num_iterations: int = 1000,
    batch_size: int = 256,
    optimizer: Optimizer | None = None,
    scheduler: Any = None,
    persistent: bool = True,
    buffer_size: int = 512,
    restart_prob: float = 0.05,
    num_steps: int = 5,
    step_size: float | None = None,
    jumps: bool = True,
    disable_progbar: bool = False,
) -> TrainingHistory:
    """Fit p(x) ∝ exp(-energy(x)) to the data by maximum likelihood, in place.

    The gradient of the log likelihood is the mean of ∇E over model samples less its mean over the
    data. The samples come from Langevin steps with a Metropolis test, so the energy that is learned
    is itself minus the log density, with no temperature to undo. Jumps between the data's
    modes, with the same test, give each mode its weight.

    Args:
        energy: A module from a batch of points to one number for each.
        data: A tensor, array or data frame with a point in each row, a ``Dataset``, or a
            ``DataLoader``. Of a batch that is a tuple, the first item is used.
        num_iterations: Updates of the parameters.
        batch_size: Data points, and as many model samples, for each. A loader keeps its own.
        optimizer: Any of torch's. The default is Adam, at a rate of 0.05 that falls to zero in the
            second half. That suits small networks; a large one needs a lower rate.
        scheduler: Of the optimiser's rate. It is stepped after each iteration.
        persistent: Whether chains carry on from a replay buffer (Tieleman, ICML 2008). If not, each
            starts at a data point, which is contrastive divergence (Hinton, 2002).
        buffer_size: The chains that are kept.
        restart_prob: The chance that a persistent chain goes back to a data point when it is drawn.
        num_steps: Langevin steps for each iteration.
        step_size: h, to the letter. By default it is tuned throughout, for each of the data's
            clusters and in proportion to their variance in each coordinate.
        jumps: Whether each chain is offered an independent draw at each iteration, from a mixture
            of Gaussians that is fitted to the data. Without, far modes get arbitrary weights.

    Raises:
        TrainingDiverged: If energies or gradients are not finite, or the chains leave the model.
    """
    iterations = options.count("num_iterations", num_iterations)
    num_steps = options.count("num_steps", num_steps)
    if not 0 <= options.finite("restart_prob", restart_prob) <= 1:
        raise ValueError(f"restart_prob must be from 0 to 1, not {restart_prob!r}.")
    step_size = None if step_size is None else options.positive("step_size", step_size)
    optimizer, scheduler = _optimiser(energy, optimizer, scheduler, iterations)
    supply = batches(data, options.count("batch_size", batch_size), energy)
    buffer_size = options.count("buffer_size", buffer_size)
    starts = torch.cat(list(first_batches(supply, buffer_size)))[:buffer_size]
    clustered = min(_MOST_CLUSTERED_ROWS, _MOST_CLUSTERED_CELLS // starts[0].numel() + 2)
    ahead = list(islice(first_batches(supply, clustered), iterations))
    supply = chain(ahead, supply)  # so that an iterator needs no batches to spare
    clusters = Clusters(torch.cat([*ahead, starts])[:clustered]) if jumps else None
    restart_prob = float(restart_prob) if persistent else 1.0
    buffer = ReplayBuffer(energy, starts, restart_prob, step_size, clusters)
    history, surpluses = TrainingHistory(buffer.points), []
    with tqdm(range(iterations), desc="Training", disable=disable_progbar) as bar:
        for _ in bar:
            batch = next(supply)
            samples, acceptance, jump_acceptance = buffer.draw(batch, num_steps)
            history.acceptance.append(acceptance)
            history.jump_acceptance.append(jump_acceptance)
            history.step_size.append(buffer.step_size)
            if clusters:
                surpluses.append(clusters.shares(samples) - clusters.shares(batch))
            _update(energy, optimizer, batch, samples, buffer, history)
            if scheduler is not None:
                scheduler.step()
            gap = history.data_energy[-1] - history.model_energy[-1]
            bar.set_postfix_str(f"gap={gap:+.2f}, acc. prob={acceptance:.2f}", refresh=False)
    warn(warnings_of(history, surpluses))
    return history


def _optimiser(energy: Any, optimizer: Any, scheduler: Any, iterations: int) -> tuple[Any, Any]:
    if not isinstance(energy, nn.Module):
        raise ValueError(f"energy must be a torch.nn.Module, not {energy!r}.")
    weights = [weight for weight in energy.parameters() if weight.requires_grad]
    if not weights:
        raise ValueError("energy has no parameters that require a gradient, so nothing to train.")
    if scheduler is not None and getattr(scheduler, "optimizer", energy) is not optimizer:
        raise ValueError("scheduler must be one of torch's, given together with its optimizer.")
    if optimizer is None:
        # The chains lag behind the energy, so Adam's usual momentum would set it swinging. Its
        # long memory of the first, huge gradients would stall it.
        optimizer = torch.optim.Adam(weights, _LEARNING_RATE, betas=(0.7, 0.95))
        return optimizer, LambdaLR(optimizer, lambda done: min(2 - 2 * done / iterations, 1) ** 2)
    held = getattr(optimizer, "param_groups", ())
    if {id(w) for group in held for w in group["params"]}.isdisjoint(map(id, weights)):
        raise ValueError(
            "optimizer must be an instance that holds the energy's parameters, such as "
            f"torch.optim.Adam(energy.parameters()), not this {type(optimizer).__name__}."
        )
    return optimizer, scheduler


def _update(
    energy: nn.Module,
    optimizer: Optimizer,
    batch: Tensor,
    samples: Tensor,
    buffer: ReplayBuffer,
    history: TrainingHistory,
) -> None:
    iteration = len(history.data_energy)

    def loss() -> Any:
        optimizer.zero_grad()
        # As one batch, so that any batch statistics are the same for both.
        found = energies(energy, torch.cat([batch, samples]))
        of_data, of_model = found[: len(batch)].mean(), found[len(batch) :].mean()
        gap = of_data - of_model
        gap.backward()
        if len(history.data_energy) == iteration:  # an optimiser may call this more than once
            history.data_energy.append(of_data.item())
            history.model_energy.append(of_model.item())
        if fault := _fault(energy, gap.item(), samples, buffer):
            error = TrainingDiverged(
                f"Training diverged at iteration {iteration + 1}: {fault}. Lower the learning "
                "rate, raise num_steps, standardise the data, or confine the energy by adding "
                "a term such as x² / 2."
            )
            error.history = history
            raise error
        return gap.detach()

    optimizer.step(loss)


def _fault(energy: nn.Module, gap: float, samples: Tensor, buffer: ReplayBuffer) -> str:
    if not math.isfinite(gap):
        return "the energy is not finite"
    if not all(w.grad.isfinite().all() for w in energy.parameters() if w.grad is not None):
        return "the gradient is not finite"
    if buffer.distance(samples) > _FURTHEST:
        return "the model samples have run away from the data"
    # True samples lie about half a unit for each coordinate above the least energy.
    if -gap > 1000 + 10 * samples[0].numel():
        return f"the samples' energy is {-gap:.3g} above the data's, so they have lost the model"
    return ""
