"""A rough density of the data, from which chains are offered jumps between its modes."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from itertools import permutations

import torch
from torch import Tensor
from torch import distributions as dist

from ..geometry.metric import MAX_DENSE_SIZE

_MOST_CLUSTERS = 32
_LEAST_ROWS = 10  # on either side of a cut
_LEAST_GAIN = 0.5  # in log likelihood for each point, for a cut to be made
_WIDE_SHARE = 0.1
_LEAST_VARIANCE = 1e-6  # of a cluster, relative to the data's


class Clusters:
    """A mixture of Gaussians, with one fitted to each cluster of the data.

    They work in float64, as a narrow one's factor would not survive less.
    """

    def __init__(self, points: Tensor) -> None:
        rows = _rows(points)
        variance = rows.var(0, correction=0)
        variance = variance.where(variance > 0, 1.0)
        self._spread = variance.sqrt()
        labels, floor = _labels(rows / self._spread), _LEAST_VARIANCE * variance
        members = _split([rows[labels == label] for label in labels.unique()], self._spread, floor)
        self._centres = torch.stack([member.mean(0) for member in members])
        offsets = torch.cat([member - member.mean(0) for member in members]) / self._spread
        within = (offsets.square().mean(0) + _LEAST_VARIANCE).sqrt()
        #: Of a typical cluster, in units of the data's spread and with the greatest at 1.
        self.proportions = within / within.max()
        means = torch.cat([self._centres, rows.mean(0, keepdim=True)])
        narrow = [_scale(member, floor) for member in members]
        scales = torch.stack([*narrow, _scale(rows, variance)])
        parts, self._means, self._scales = _gaussian(means, scales), means, scales
        roots = rows.new_tensor([len(member) for member in members]).sqrt()  # to favour rare ones
        shares = (1 - _WIDE_SHARE) * roots / roots.sum()
        weights = dist.Categorical(torch.cat([shares, shares.new_tensor([_WIDE_SHARE])]))
        #: Of flat points: a Gaussian for each cluster, and a wide one to find mass elsewhere.
        self.mixture = dist.MixtureSameFamily(weights, parts, validate_args=False)

    def __len__(self) -> int:
        return len(self._centres)

    def draw(self, count: int) -> Tensor:
        """Draw from ``mixture``, whose own sampler would copy every factor for every draw."""
        parts = self.mixture.mixture_distribution.sample((count,))
        noise = torch.randn_like(means := self._means[parts])
        if self._scales.dim() == 2:
            return means + self._scales[parts] * noise
        return means + torch.einsum("kij,nj->kni", self._scales, noise)[parts, torch.arange(count)]

    def nearest(self, points: Tensor) -> Tensor:
        return torch.cdist(_rows(points) / self._spread, self._centres / self._spread).argmin(1)

    def shares(self, points: Tensor) -> Tensor:
        """The share of the points that is nearest to each cluster."""
        return self.nearest(points).bincount(minlength=len(self)) / len(points)


def _rows(points: Tensor) -> Tensor:
    return points.reshape(len(points), -1).double()


def _labels(rows: Tensor) -> Tensor:
    from scipy.cluster.vq import kmeans2

    rows_per_cluster = min(max(4 * rows.shape[1], 16), 512)
    count = min(max(len(rows.unique(dim=0)) // rows_per_cluster, 1), _MOST_CLUSTERS)
    seed = int(torch.randint(2**31, ()))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of a cluster that is left empty
        _, labels = kmeans2(rows.numpy(force=True), count, minit="++", seed=seed)
    return torch.from_numpy(labels).to(rows.device)


def _split(members: list[Tensor], spread: Tensor, floor: Tensor) -> list[Tensor]:
    """Halve clusters while that predicts held-out points better.

    In many dimensions k-means has few centres, and often leaves two modes to one of them.
    """
    whole: list[Tensor] = []
    while members and len(whole) + len(members) < 2 * _MOST_CLUSTERS:
        rows, *members = members
        distinct, copy_of = rows.unique(dim=0, return_inverse=True)  # a copy is not held out
        if len(distinct) >= 2 * _LEAST_ROWS:
            is_low = _low_side(distinct / spread)
            sides = distinct[is_low], distinct[~is_low]
            if _held_out(sides, floor) > _held_out([distinct], floor) + _LEAST_GAIN * len(distinct):
                members += [rows[is_low[copy_of]], rows[~is_low[copy_of]]]
                continue
        whole.append(rows)
    return whole + members


def _low_side(rows: Tensor) -> Tensor:
    """Cut the principal axis where the most variance lies between the sides (Otsu, 1979)."""
    along, order = torch.pca_lowrank(rows, 1, niter=8)[0][:, 0].sort()
    below = torch.arange(1, len(rows) + 1, device=rows.device)
    between = along.cumsum(0).square() / (below * (len(rows) - below))
    return order.argsort() < _LEAST_ROWS + between[_LEAST_ROWS - 1 : -_LEAST_ROWS].argmax()


def _held_out(parts: Sequence[Tensor], floor: Tensor) -> float:
    """The log likelihood of each part's halves, under a Gaussian fitted to the other."""
    total, count = 0.0, sum(map(len, parts))
    for rows in parts:
        for seen, unseen in permutations([rows[::2], rows[1::2]]):
            log_densities = _gaussian(seen.mean(0), _scale(seen, floor)).log_prob(unseen)
            total += float((log_densities + math.log(len(rows) / count)).sum())
    return total


def _gaussian(means: Tensor, scales: Tensor) -> dist.Distribution:
    if scales.dim() > means.dim():
        return dist.MultivariateNormal(means, scale_tril=scales, validate_args=False)
    return dist.Independent(dist.Normal(means, scales, validate_args=False), 1)


def _scale(rows: Tensor, floor: Tensor) -> Tensor:
    """Estimate the rows' scale, as a Cholesky factor or as standard deviations.

    Correlations are shrunk by the share of them that is chance (Schäfer and Strimmer, 2005).
    """
    (count, size), offsets = rows.shape, rows - rows.mean(0)
    variance = offsets.square().mean(0) + floor
    if size > MAX_DENSE_SIZE:
        return variance.sqrt()
    covariance = offsets.T @ offsets / count
    seen = (covariance.square() / variance.outer(variance)).triu(1).sum()
    copies = rows.unique(dim=0, return_counts=True)[1]
    by_chance = size * (size - 1) / 2 * (copies / count).square().sum()
    share = (by_chance / seen).nan_to_num(1.0).clamp(size / (count + size), 1)
    return torch.linalg.cholesky(covariance.lerp(variance.diag(), share))
