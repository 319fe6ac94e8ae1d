"""Coordinates for coefficients that each have a latent scale of their own, as in a horseshoe."""

from __future__ import annotations

from functools import partial
from itertools import permutations, product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .fit import Fit
from .hessian import STEP, Gradients
from .transform import Image, site_of, with_site

_POINTS, _PASSES, _PROBES = 48, 3, 4
_MOST_SITES, _MOST_SCALARS = 6, 32  # that are tried
_MOST_ELEMENTS = 256  # on which what a site's elements share is chosen
_POWERS = (2.0, -2.0, 1.0, -1.0)  # for a scale or a variance, non-centred or centred
_KNEES, _CAPS = 24, (2.0, 0.0, -2.0, -4.0, -6.0)  # the second are beside the largest u
_LEAST_SPREAD = 0.5  # of the parents
_FEW, _SHIFT = 5, 8.0  # elements, and how far their parents move, in the first test
_WORST_RESIDUAL = 2.0  # of the conditional modes, in conditional variances


class LocalScales(NamedTuple):
    """The transform x = σ² c eᵠᵘ + σ z of one site, with 1/σ² = α (1 + exp(u - knee)).

    Each element's u is ``power`` times the sum of its parent in another site and of any global
    scales. It levels off at ``cap``, as a regularised horseshoe's does. For a normal prior and
    likelihood these are the conditional mean and variance, whether the model is centred (q = 0) or
    not (q = 1/2).
    """

    child: int  #: the first coordinate of the site
    parent: int  #: and that of its scales
    shared: Tensor  #: the weight of each coordinate as a global scale
    power: Tensor
    cap: Tensor
    q: Tensor
    log_alpha: Tensor
    knee: Tensor
    c: Tensor

    def forward(self, z: Tensor) -> Image:
        _, log_scale, mode = terms = self.terms(z)
        x = with_site(z, self.child, mode + log_scale.exp() * self._site(z, self.child))
        return Image(x, log_scale.sum(-1), partial(self._pullback, terms, z))

    def inverse(self, x: Tensor) -> Image:
        _, log_scale, mode = terms = self.terms(x)
        z = with_site(x, self.child, (self._site(x, self.child) - mode) / log_scale.exp())
        return Image(z, log_scale.sum(-1), partial(self._pullback, terms, z))

    def _pullback(self, terms: tuple[Tensor, ...], z: Tensor, gradient: Tensor) -> Tensor:
        u, log_scale, mode = terms
        own, share = self._site(gradient, self.child), (u - self.knee).sigmoid()
        scaled = own * log_scale.exp()
        by_u = own * mode * (self.q - share) - (scaled * self._site(z, self.child) + 1) * share / 2
        by_parent = by_u * self.power * -(u - self.cap).expm1()
        gradient = with_site(gradient, self.parent, self._site(gradient, self.parent) + by_parent)
        return with_site(gradient, self.child, scaled) + by_parent.sum(-1, True) * self.shared

    def terms(self, point: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Find u, log σ and the mode."""
        parents = self._site(point, self.parent) + (point * self.shared).sum(-1, True)
        u = -torch.logaddexp(-self.power * parents, -self.cap)
        log_scale = -(self.log_alpha + torch.logaddexp(u - self.knee, u.new_zeros(()))) / 2
        return u, log_scale, self.c * (2 * log_scale + self.q * u).exp()

    def _site(self, point: Tensor, start: int) -> Tensor:
        return site_of(point, start, len(self.c))


def find_local_scales(
    gradients_at: Gradients, fit: Fit, sites: np.ndarray, random: np.random.Generator
) -> LocalScales | None:
    """For the first site whose curvatures follow another of the same size, element by element."""
    rows = np.unique(np.linspace(0, len(fit.positions) - 1, _POINTS).astype(int))
    x, g, sizes = fit.positions[rows], fit.gradients[rows], np.bincount(sites)
    largest = np.argsort(-sizes, kind="stable")[:_MOST_SITES]
    for child, parent in permutations(largest[sizes[largest] >= _FEW], 2):
        own, parents = sites == child, sites == parent
        if sizes[child] != sizes[parent] or np.median(x[:, parents].std(0)) < _LEAST_SPREAD:
            continue
        growth = partial(_growth, gradients_at, fit, own, parents)
        if growth(-_SHIFT, _SHIFT) < 2 + growth(-_SHIFT, _SHIFT, of_others=True):
            continue
        is_capped = max(growth(by, 2 * by) for by in (-_SHIFT, _SHIFT)) < _SHIFT / 2
        curvatures = _diagonals(gradients_at, x, g, own, random)
        shared = _global_scales(gradients_at, x[0], own, parents, sizes[sites])
        fields = _fitted(x[:, parents] + x @ shared[:, None], np.log(curvatures), is_capped)
        scales = LocalScales(
            int(own.argmax()), int(parents.argmax()), torch.from_numpy(shared), *fields
        )
        if found := _with_modes(scales, x, x[:, own] + g[:, own] / curvatures):
            return found
    return None


def _growth(
    gradients_at: Gradients,
    fit: Fit,
    own: np.ndarray,
    parents: np.ndarray,
    start: float,
    stop: float,
    of_others: bool = False,
) -> float:
    """How far a few elements' log curvatures move between two shifts of their parents."""
    few = np.linspace(0, own.sum() - 1, min(own.sum(), _FEW)).astype(int)
    is_element, is_moved = (
        np.arange(len(own)) == np.flatnonzero(site)[some, None]
        for site, some in ((own, few), (parents, np.roll(few, of_others)))
    )
    step = STEP * is_element / fit.gradients.std(0) / np.exp(max(abs(start), abs(stop)))
    points = (np.where(own, 0, fit.positions[0]) + by * is_moved for by in (start, stop))
    before, after = ((gradients_at(x + step) - gradients_at(x))[is_element] for x in points)
    return np.median(np.abs(np.nan_to_num(np.log(after / before), False, 0, 0, 0)))


def _global_scales(
    gradients_at: Gradients, x: np.ndarray, own: np.ndarray, parents: np.ndarray, sizes: np.ndarray
) -> np.ndarray:
    """The weight of each scalar that acts on the site just as all its parents together do."""
    scalars, weights = np.flatnonzero(sizes == 1)[:_MOST_SCALARS], np.zeros(len(x))
    steps = STEP * np.vstack([parents, np.arange(len(x)) == scalars[:, None]])
    together, *each = (gradients_at(x + steps) - gradients_at(x - steps))[:, own]
    ratios = np.reshape(each, (-1, len(together))) / together
    middle = np.median(ratios, 1)
    is_scale = np.median(np.abs(ratios - middle[:, None]), 1) < 0.01 * np.abs(middle)
    weights[scalars] = np.where(is_scale, middle, 0)
    return weights


def _diagonals(
    gradients_at: Gradients,
    x: np.ndarray,
    g: np.ndarray,
    own: np.ndarray,
    random: np.random.Generator,
) -> np.ndarray:
    """The site's curvatures at each point, by Hutchinson's probes in ever better units."""
    curvatures = np.tile(np.median(np.square(g[:, own]), 0), (len(x), 1))
    for _ in range(_PASSES):
        unit, total = curvatures**-0.5, np.zeros_like(curvatures)
        for signs in random.choice([-1.0, 1.0], (_PROBES, *unit.shape)):
            moved = x.copy()
            moved[:, own] += STEP * unit * signs
            total += (g - gradients_at(moved))[:, own] * signs
        curvatures = np.abs(total) / (_PROBES * STEP * unit) + 1e-6 * curvatures
    return curvatures


def _fitted(parents: np.ndarray, logs: np.ndarray, is_capped: bool) -> list[Tensor]:
    """The power, cap and knees on a grid that fit the log curvatures best."""

    def errors(u: np.ndarray, logs: np.ndarray, knees: np.ndarray) -> np.ndarray:
        return np.stack([(logs - np.log1p(np.exp(u - knee))).var(0) for knee in knees])

    def misfit(choice: tuple[float, float]) -> float:
        u = -np.logaddexp(-choice[0] * parents[:, some], -choice[1])
        return errors(u, logs[:, some], np.linspace(u.min(), u.max(), _KNEES // 3)).min(0).mean()

    some = np.argsort(-parents.max(0))[:_MOST_ELEMENTS]
    beyond = _CAPS if is_capped else (100.0,)
    choices = [(p, (p * parents).max() + by) for p, by in product(_POWERS, beyond)]
    power, cap = min(choices, key=misfit)
    u = -np.logaddexp(-power * parents, -cap)
    knees = np.linspace(u.min() - 2, u.max() + 2, _KNEES)
    found = errors(u, logs, knees)
    # An element that has stayed on one side of its knee takes the site's.
    pull = np.square(knees - knees[found.sum(1).argmin()])[:, None] / len(u)
    knee = knees[(np.log(found) + pull).argmin(0)]
    log_alpha = (logs - np.log1p(np.exp(u - knee))).mean(0)
    fields = power, cap, 0.5 * (power > 0), log_alpha, knee, np.ones_like(knee)
    return [torch.tensor(x, dtype=torch.float64, device="cpu") for x in fields]


def _with_modes(found: LocalScales, x: np.ndarray, modes: np.ndarray) -> LocalScales | None:
    """With the q and c that fit the conditional modes, or None if none do."""
    tried = []
    for q in found.q, 0.5 - found.q:
        _, log_scale, shape = (t.numpy() for t in found._replace(q=q).terms(torch.from_numpy(x)))
        y, feature = modes / np.exp(log_scale), shape / np.exp(log_scale)
        c = (y * feature).sum(0) / np.square(feature).sum(0)
        residuals = np.square(y - c * feature).mean(0)
        c *= (1 - 2 * residuals / np.square(c * feature).sum(0)).clip(0)
        tried.append((np.median(residuals), found._replace(q=q, c=torch.from_numpy(c))))
    residual, best = min(tried, key=lambda pair: pair[0])
    return best if residual < _WORST_RESIDUAL else None
