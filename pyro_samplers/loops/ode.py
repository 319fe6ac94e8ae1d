"""``odeint``: the adaptive Runge-Kutta method of Dormand and Prince, of order 5(4).

The control of the step size follows Hairer, Nørsett and Wanner, Solving Ordinary Differential
Equations I, section II.4.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from pyro.ops.integrator import register_exception_handler
from torch import Tensor

from ..compiler import Leaves, differentiable_scan, differentiable_while, is_eager, ties_ignored
from ..options import count

_NODES = (1 / 5, 3 / 10, 4 / 5, 8 / 9, 1.0, 1.0)
_STAGES = (
    (1 / 5,),
    (3 / 40, 9 / 40),
    (44 / 45, -56 / 15, 32 / 9),
    (19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729),
    (9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656),
    (35 / 384, 0.0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84),  # which gives the solution
)
_ERROR = (71 / 57600, 0.0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40)
_SAFETY, _LEAST_FACTOR, _MOST_FACTOR = 0.9, 0.2, 10.0
_SHORTEST_STEP = 1e-14  # as a share of the interval, below which time no longer moves
_SIZES_PER_NAT = 16
_MAX_NUM_STEPS = 10_000

Slope = Callable[[Tensor, Tensor], Tensor]


class SolverError(ArithmeticError):
    """The error of a differential equation that ``odeint`` could not solve within its bound.

    Our samplers and Pyro's HMC and NUTS take it for a density of zero.
    """


register_exception_handler("pyro_samplers.odeint", lambda error: isinstance(error, SolverError))


def odeint(
    func: Callable[[Tensor, Any], Any],
    y0: Any,
    t: Tensor,
    *,
    rtol: float | Tensor = 1e-7,
    atol: float | Tensor = 1e-9,
    method: str | None = None,
    options: Mapping[str, Any] | None = None,
    event_fn: None = None,
) -> Any:
    """Solve dy/dt = ``func(t, y)`` from ``y(t[0]) = y0``, by the method of Dormand and Prince.

    It is called as torchdiffeq's ``odeint`` is, and the kernels compile it as a loop. Gradients
    reach ``y0``, ``t`` and whatever ``func`` closes over. The method is not for stiff equations.

    Args:
        func: The derivative, from a scalar time and a state. It has no side effects.
        y0: A tensor of floats, or a tuple of them.
        t: The times at which the solution is wanted, in increasing or decreasing order. A step ends
            at each of them.
        rtol, atol: One step may err by ``atol + rtol * abs(y)``, as a root mean square.
        method: None or ``"dopri5"``.
        options: ``max_num_steps`` bounds the steps between two times, rejected ones included. It is
            10,000 by default. ``first_step`` is the size of the first one.
        event_fn: None, as events are not supported.

    Returns:
        The solution, of shape ``(len(t), *y0.shape)``, or a tuple of such.

    Raises:
        SolverError: If the bound is passed or the solution is not finite. In native code and under
            ``vmap`` the whole solution is NaN instead.
    """
    if event_fn is not None:
        raise ValueError("odeint does not support event_fn.")
    if isinstance(y0, tuple | list):
        return _solve_tuple(func, y0, t, rtol=rtol, atol=atol, method=method, options=options)
    settings = {"max_num_steps": _MAX_NUM_STEPS, "first_step": None, **(options or {})}
    _check(y0, t, method, settings, rtol, atol)
    limit, times = count("max_num_steps", settings["max_num_steps"]), t.double()
    if len(t) == 1:
        return y0[None]

    def slope(time: Tensor, y: Tensor) -> Tensor:
        found = func(time.to(y.dtype), y)
        if not isinstance(found, Tensor) or found.shape != y.shape:
            what = tuple(found.shape) if isinstance(found, Tensor) else type(found).__name__
            raise ValueError(f"func must return a tensor of shape {tuple(y.shape)}, not {what}.")
        return found.to(y.dtype)

    def advance(carry: Leaves, ends: Leaves) -> tuple[Leaves, Leaves]:
        interval = _Interval(slope, ends[0], ends[1] - ends[0], rtol, atol)
        y, k, size = interval.solved(limit, *carry)
        return (y, k, size), (y,)

    k0 = slope(times[0], y0)
    if settings["first_step"] is None:
        size = _first_step(y0.detach(), k0.detach(), atol + rtol * y0.detach().abs())
    else:
        size = torch.as_tensor(settings["first_step"], dtype=torch.float64, device=y0.device)
    (*_, size), (later,) = differentiable_scan(
        advance, (y0, k0, size), (times[:-1], times[1:]), len(t) - 1, is_exact=False
    )
    if is_eager() and size.isnan():
        raise SolverError(
            f"odeint did not reach the next time within max_num_steps={limit} steps, or the "
            "solution is not finite. If the equation is sound there and not stiff, allow more by "
            'options={"max_num_steps": ...}, or loosen rtol and atol.'
        )
    return torch.where(size.isnan(), math.nan, torch.cat([y0[None], later]))


class _Control(NamedTuple):
    tries_left: Tensor
    done: Tensor  #: the share of the interval
    size: Tensor  #: of the next step, in units of time. NaN once the solver has failed


class _Interval(NamedTuple):
    """The equation between two output times. Steps are shares of it, so they follow its ends."""

    slope: Slope
    start: Tensor
    width: Tensor
    rtol: float | Tensor
    atol: float | Tensor

    def solved(self, limit: int, y: Tensor, k: Tensor, size: Tensor) -> Leaves:
        """The state and its slope at the end, and the size of the next step."""
        size = torch.maximum(size, 100 * _SHORTEST_STEP * self.width.abs()).detach()
        start = (y, k), _Control(size.new_full((), limit), size.new_zeros(()), size)
        (y, k), control = differentiable_while(self.attempt, self.step, start, self.is_over, limit)
        with ties_ignored():
            has_failed = self.is_over(control) & (control.done < 1)
        return y, k, torch.where(has_failed, math.nan, control.size)

    def is_over(self, control: _Control) -> Tensor:
        with ties_ignored():
            moves = control.size > _SHORTEST_STEP * self.width.abs()
            return (control.done >= 1) | (control.tries_left < 1) | ~moves

    def stages(self, y: Tensor, k: Tensor, done: Tensor, share: Tensor) -> tuple[Tensor, Leaves]:
        """The state after one step, and the step's slopes. The last is the next step's first."""
        time, h, slopes = self.start + done * self.width, share * self.width, [k]
        rounded = h.to(y.dtype)
        for node, weights in zip(_NODES, _STAGES, strict=True):
            ahead = y + rounded * _combined(weights, slopes)
            slopes.append(self.slope(torch.add(time, h, alpha=node), ahead))
        return ahead, tuple(slopes)

    def step(self, carry: Leaves, inputs: Leaves) -> Leaves:
        y, slopes = self.stages(*carry, *inputs)
        return y, slopes[-1]

    def attempt(self, carry: Leaves, control: _Control) -> tuple[Leaves, _Control, Leaves]:
        """Try one step. A rejected one counts as a step of no length."""
        (y, k), (tries_left, done, size), width = carry, control, self.width.detach().abs()
        with ties_ignored():
            # On a grid, steps stay the same as parameters move a little. So the gradient, which
            # holds them fixed, is that of the computed solution at any tolerance.
            share = ((size / width).log() * _SIZES_PER_NAT).round().div(_SIZES_PER_NAT).exp()
            is_last = share >= 1 - done
            share = torch.where(is_last, 1 - done, share)
        ahead, slopes = self.stages(y, k, done, share)
        with torch.no_grad(), ties_ignored():
            allowed = self.atol + self.rtol * torch.maximum(y.abs(), ahead.abs())
            errors = _combined(_ERROR, slopes) / allowed + 0 * ahead  # NaN if that overflowed
            h = share * width
            squared = errors.double().square().mean() * h * h
            is_accepted = squared <= 1
            factor = (_SAFETY * squared**-0.1).nan_to_num(0.0).clamp(_LEAST_FACTOR, _MOST_FACTOR)
            # A step that the end of the interval cut short says little of the size that would do.
            has_arrived = is_last & is_accepted
            size = torch.where(has_arrived, torch.maximum(size, h * factor), h * factor)
            taken = torch.where(is_accepted, share, 0.0)
            control = _Control(tries_left - 1, torch.where(has_arrived, 1.0, done + taken), size)
        updated = ahead, slopes[-1]
        if is_eager():  # so that no NaN of a rejected step gets into the gradient
            return updated if is_accepted else carry, control, (done, taken)
        chosen = tuple(torch.where(is_accepted, *pair) for pair in zip(updated, carry, strict=True))
        return chosen, control, (done, taken)


def _combined(weights: Sequence[float], slopes: Sequence[Tensor]) -> Tensor:
    total = weights[0] * slopes[0]
    for weight, slope in zip(weights[1:], slopes[1:], strict=True):
        total = torch.add(total, slope, alpha=weight) if weight else total
    return total


def _first_step(y: Tensor, k: Tensor, allowed: Tensor) -> Tensor:
    """A hundredth of the time in which the state would change by its own size."""
    with ties_ignored():
        state, speed = ((x / allowed).double().square().mean().sqrt() for x in (y, k))
        return torch.where((state > 1e-5) & (speed > 1e-5), 0.01 * state / speed, 1e-6)


def _solve_tuple(func: Any, y0: Sequence[Tensor], t: Tensor, **settings: Any) -> Leaves:
    def joined(parts: Sequence[Tensor]) -> Tensor:
        return torch.cat([part.reshape(-1) for part in parts])

    def split(flat: Tensor) -> Leaves:
        pairs = zip(flat.split([like.numel() for like in y0], -1), y0, strict=True)
        return tuple(part.reshape(flat.shape[:-1] + like.shape) for part, like in pairs)

    return split(odeint(lambda time, y: joined(func(time, split(y))), joined(y0), t, **settings))


def _check(y0: Any, t: Any, method: Any, settings: Mapping[str, Any], *tolerances: Any) -> None:
    if not (isinstance(y0, Tensor) and y0.is_floating_point()):
        raise TypeError("y0 must be a tensor of floats, or a tuple of them.")
    if not (isinstance(t, Tensor) and t.dim() == 1 and len(t)):
        raise ValueError("t must be a tensor with one dimension, which starts at the time of y0.")
    if method not in (None, "dopri5"):
        raise ValueError(f'odeint has only the method "dopri5", not {method!r}.')
    if unknown := settings.keys() - {"max_num_steps", "first_step"}:
        raise ValueError(f"odeint's options are max_num_steps and first_step, not {min(unknown)}.")
    if not is_eager():
        return
    rtol, atol = map(torch.as_tensor, tolerances)
    if not ((rtol >= 0).all() and (atol > 0).all()):
        raise ValueError("atol must be positive, and rtol must not be negative.")
    if settings["first_step"] is not None and not settings["first_step"] > 0:
        raise ValueError(f"first_step must be positive, not {settings['first_step']}.")
