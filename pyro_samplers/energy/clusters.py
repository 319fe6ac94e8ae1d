"""A rough density of the data, from which chains are offered jumps between its modes."""

from __future__ import annotations

import warnings

import torch
from torch import Tensor
from torch import distributions as dist

from ..geometry.metric import MAX_DENSE_SIZE

_MOST_CLUSTERS = 32
_WIDE_SHARE = 0.1
_LEAST_VARIANCE = 1e-6  # of a cluster, relative to the data's


class Clusters:
    """Those of k-means. They work in float64, as a narrow one's factor would not survive less."""

    def __init__(self, points: Tensor) -> None:
        rows = _rows(points)
        variance = rows.var(0, correction=0)
        variance = variance.where(variance > 0, 1.0)
        self._spread = variance.sqrt()
        labels = _labels(rows / self._spread)
        members = [rows[labels == label] for label in labels.unique()]
        self._centres = torch.stack([member.mean(0) for member in members])
        means = torch.cat([self._centres, rows.mean(0, keepdim=True)])
        narrow = [_scale(member, _LEAST_VARIANCE * variance) for member in members]
        scales = torch.stack([*narrow, _scale(rows, variance)])
        parts = (
            dist.MultivariateNormal(means, scale_tril=scales, validate_args=False)
            if scales.dim() == 3
            else dist.Independent(dist.Normal(means, scales, validate_args=False), 1)
        )
        shares = [(1 - _WIDE_SHARE) * len(member) / len(rows) for member in members]
        weights = dist.Categorical(rows.new_tensor([*shares, _WIDE_SHARE]))
        #: Of flat points: a Gaussian for each cluster, and a wide one to find mass elsewhere.
        self.mixture = dist.MixtureSameFamily(weights, parts, validate_args=False)

    def shares(self, points: Tensor) -> Tensor:
        """Of the points that are nearest to each cluster."""
        nearest = torch.cdist(_rows(points) / self._spread, self._centres / self._spread).argmin(1)
        return nearest.bincount(minlength=len(self._centres)) / len(points)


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


def _scale(rows: Tensor, floor: Tensor) -> Tensor:
    """A Cholesky factor, with correlations shrunk where rows are few; or standard deviations."""
    (count, size), offsets = rows.shape, rows - rows.mean(0)
    variance = offsets.square().mean(0) + floor
    if size > MAX_DENSE_SIZE:
        return variance.sqrt()
    return torch.linalg.cholesky((offsets.T @ offsets + size * variance.diag()) / (count + size))
