"""Control as inference (Levine, arXiv:1805.00909) in a grid world with a goal and a pit.

Trajectories drawn in proportion to exp(total reward) are those of the soft-optimal policy, so a
policy and its values can be learned by counting them.
"""

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from models.generative.common import draws
from pyro_samplers import Gibbs

#: For entering a cell, or staying in it by walking into a wall. Cells are numbered row by row.
REWARDS = [[0.0, 0.0, 0.0], [0.0, -2.0, 0.0], [0.5, 0.0, 2.0]]
MOVES = [(-1, 0), (1, 0), (0, -1), (0, 1)]
SIDE, HORIZON, START = len(REWARDS), 5, 0


def _clamp(index: int) -> int:
    return min(max(index, 0), SIDE - 1)


#: The cell that each move from each cell leads to.
NEXT = torch.tensor(
    [
        [SIDE * _clamp(row + down) + _clamp(column + right) for down, right in MOVES]
        for row in range(SIDE)
        for column in range(SIDE)
    ]
)


def rewards() -> Tensor:
    return torch.tensor(REWARDS).flatten()


def cells(moves: Tensor) -> Tensor:
    """The cells along a batch of trajectories, from the start on."""
    path = [torch.full((len(moves),), START)]
    for move in moves.unbind(1):
        path.append(NEXT[path[-1], move])
    return torch.stack(path, 1)


def model() -> None:
    with pyro.plate("time", HORIZON):
        moves = pyro.sample("moves", dist.Categorical(torch.ones(len(MOVES))))
    pyro.factor("reward", rewards()[cells(moves[None])[:, 1:]].sum())


def sample(count: int = 20_000) -> Tensor:
    return draws(Gibbs(model), count=count)["moves"].long()


def train(moves: Tensor) -> tuple[Tensor, Tensor]:
    """The policy (time, cell, move) of the trajectories, and its values (time, cell).

    A value is the reward still to come plus the entropy of the moves. It is NaN where no trajectory
    has been.
    """
    counts = torch.zeros(HORIZON, *NEXT.shape)
    visited = torch.arange(HORIZON), cells(moves)[:, :-1], moves
    counts.index_put_(visited, torch.tensor(1.0), accumulate=True)
    policy = counts / counts.sum(-1, keepdim=True)
    values = [torch.zeros(len(NEXT))]
    for now in policy.flip(0):
        gains = (rewards() + values[0].nan_to_num())[NEXT]
        values.insert(0, (now * gains - torch.xlogy(now, now)).sum(-1))
    return policy, torch.stack(values[:-1])


def truth() -> tuple[Tensor, Tensor]:
    """The same by soft value iteration: V(cell) = log Σ exp(reward(next) + V(next))."""
    policy, values = [], [torch.zeros(len(NEXT))]
    for _ in range(HORIZON):
        gains = (rewards() + values[0])[NEXT]
        policy.insert(0, gains.softmax(-1))
        values.insert(0, gains.logsumexp(-1))
    return torch.stack(policy), torch.stack(values[:-1])
