"""A normalising flow of zuko's as an independent proposal."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from ..target import isolated
from ..transitions.flow import FlowFunctions, FlowProposal
from ..transitions.student import Student
from .base import LearnedProposal, Scope

_BATCH = 256
_LEARNING_RATE = 0.01
_HIDDEN = (32, 32)
_STUDENT_DF = 3.0
_SPOTS = (-40.0, -7.0, -4.0, -1.5, 0.3, 1.5, 4.0, 7.0, 40.0)
_ROUND_TRIP_ERROR = 1e-3


class Flow(LearnedProposal):
    """Independent draws from a normalising flow, which warm-up trains and then freezes.

    Warm-up looks for modes, and then alternates draws with maximum-likelihood training on them
    (Gabrié, Rotskoff and Vanden-Eijnden, PNAS 119, 2022). The kernel's test or weights keep the
    draws exact, however good the flow. It works on the unconstrained scale, and needs zuko:
    ``pip install zuko``.

    Args:
        build: From the number of coordinates to a new zuko flow, such as ``zuko.flows.NSF``. Its
            transform is used, on standard normal noise. A periodic or bounded one proposes only
            where it is a bijection. The default has affine and spline layers.
    """

    def __init__(self, build: Callable[[int], nn.Module] | None = None) -> None:
        if build is not None and (isinstance(build, nn.Module) or not callable(build)):
            raise ValueError(
                "Flow takes a function from a size to a new zuko flow, such as zuko.flows.NSF, "
                f"not {type(build).__name__}. For a flow that is trained already, use "
                "Independent(flow())."
            )
        _zuko()
        self.build = build or _default_flow

    def as_distribution(self, scope: Scope) -> FlowProposal:
        example, compiled = scope.example, scope.compiled
        flow = self.build(len(example))
        if not isinstance(flow, _zuko().lazy.Flow):
            raise ValueError(f"Flow's build must return a zuko.flows.Flow, not {type(flow)}.")
        network = _Network(copy.deepcopy(flow.transform).to(example).eval())
        weights = parameters_to_vector(network.layers.parameters()).detach()
        forward, log_prob = network.forward, network.log_prob
        if not network.is_bijection(weights, len(example)):
            forward, log_prob = network.forward_in_part, network.log_prob_in_part
        examples = (weights, torch.zeros_like(example)), (weights / 2, torch.ones_like(example))
        functions = FlowFunctions(
            compiled.prepare(forward, *examples),
            compiled.prepare(log_prob, *examples),
            network.train,
        )
        student = Student.standard(example, _STUDENT_DF)
        return FlowProposal(scope.block, functions, weights, student)


class _Network:
    """Layers from points to noise. Chains share them, so each brings its own weights."""

    def __init__(self, layers: nn.Module) -> None:
        self.layers, self._pristine = layers, copy.deepcopy(layers)

    def forward(self, weights: Tensor, noise: Tensor) -> Tensor:
        return self._with(weights, lambda transform: transform.inv(noise))

    def log_prob(self, weights: Tensor, point: Tensor) -> Tensor:
        return self._with(weights, lambda transform: _log_prob(transform, point))

    @torch.no_grad()
    def is_bijection(self, weights: Tensor, size: int) -> bool:
        """Whether the flow and its inverse undo each other, far out too."""
        spots = weights.new_tensor(_SPOTS)[:, None].expand(-1, size)

        def round_trips(transform: Any) -> Tensor:
            there, back = transform(transform.inv(spots)), transform.inv(transform(spots))
            return _returns(spots, there) & _returns(spots, back)

        return bool(self._with(weights, round_trips))

    def forward_in_part(self, weights: Tensor, noise: Tensor) -> Tensor:
        """Map noise to a point, or to NaN (a rejection) if the flow does not map it back."""

        def forward(transform: Any) -> Tensor:
            point = transform.inv(noise)
            return torch.where(_returns(noise, transform(point)), point, math.nan)

        return self._with(weights, forward)

    def log_prob_in_part(self, weights: Tensor, point: Tensor) -> Tensor:
        """The density of ``forward_in_part``, which is zero at a point that no noise leads to."""
        again = self._with(weights, lambda transform: transform.inv(transform(point)))
        return torch.where(_returns(point, again), self.log_prob(weights, point), -math.inf)

    @torch.inference_mode(False)
    @torch.enable_grad()
    def train(
        self, weights: Tensor, points: Tensor, steps: int, random: np.random.Generator
    ) -> Tensor:
        layers = copy.deepcopy(self._pristine)
        vector_to_parameters(weights.clone(), layers.parameters())
        optimiser = torch.optim.Adam(layers.parameters(), _LEARNING_RATE, foreach=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
        for rows in random.integers(len(points), size=(steps, _BATCH)):
            optimiser.zero_grad()
            (-_log_prob(layers(), points[rows]).mean()).backward()
            nn.utils.clip_grad_norm_(layers.parameters(), 1.0, foreach=True)
            optimiser.step()
            schedule.step()
        trained = parameters_to_vector(layers.parameters()).detach()
        return trained if trained.isfinite().all() else weights

    def _with(self, weights: Tensor, use: Callable[[Any], Tensor]) -> Tensor:
        """Call ``use`` on the flow's transform with these weights.

        zuko's transforms read their weights late, so they are used within the call.
        """
        user = _User(self.layers, use)
        shapes = {name: part.shape for name, part in user.named_parameters()}
        parts = weights.split([shape.numel() for shape in shapes.values()])
        named = {name: x.view(shapes[name]) for name, x in zip(shapes, parts, strict=True)}
        with isolated():
            return torch.func.functional_call(user, named, ())


class _User(nn.Module):
    def __init__(self, layers: nn.Module, use: Callable[[Any], Tensor]) -> None:
        super().__init__()
        self.layers, self.use = layers, use

    def forward(self) -> Tensor:
        return self.use(self.layers())


def _returns(start: Tensor, end: Tensor) -> Tensor:
    return ((end - start).abs() < _ROUND_TRIP_ERROR).all()


def _log_prob(transform: Any, points: Tensor) -> Tensor:
    noise, log_jacobian = transform.call_and_ladj(points)
    if log_jacobian.shape == noise.shape:  # an element-wise flow
        log_jacobian = log_jacobian.sum(-1)
    return log_jacobian - (noise.square() + math.log(2 * math.pi)).sum(-1) / 2


def _default_flow(size: int) -> nn.Module:
    """Build affine layers, which straighten a curved ridge, and splines, which part modes."""
    flows = _zuko().flows
    options = {"transforms": 2, "hidden_features": _HIDDEN, "passes": 2, "activation": nn.ELU}
    affine, spline = flows.MAF(size, **options), flows.NSF(size, **options)
    layers = [*affine.transform.transforms, *spline.transform.transforms]
    for layer in layers:  # each starts as the identity, so that a short training does no harm
        for output in (layer.hyper[-1] if size > 1 else layer).parameters():
            nn.init.zeros_(output)
    return flows.Flow(layers, spline.base)


def _zuko() -> Any:
    try:
        import zuko
    except ImportError as error:
        raise ImportError("Flow needs zuko: pip install zuko.") from error
    return zuko
