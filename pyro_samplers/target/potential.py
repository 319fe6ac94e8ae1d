"""A density given directly as a potential function."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from ..compiler import continuous
from .base import PLACEHOLDER, Evaluation, Target
from .errors import FAILED_EVALUATION, ModelError
from .layout import Layout, as_tensor
from .program import running
from .setup.explain import explain
from .setup.mistakes import naming_mistakes
from .setup.randomness import refuse_hidden_draws


class PotentialTarget(Target):
    """The density ``exp(-potential_fn(params))``, with params shaped like ``initial_params``."""

    def __init__(
        self,
        potential_fn: Callable[[dict[str, Tensor]], Any],
        initial_params: Mapping[str, Any] | None,
    ) -> None:
        if not isinstance(initial_params, Mapping):
            raise ModelError(
                "A potential_fn does not tell the names and shapes of its parameters. "
                "Pass MCMC initial_params, a dict from names to tensors."
            )
        if not initial_params:
            potential_fn, initial_params = _of_placeholder, {PLACEHOLDER: torch.zeros(()).double()}
        self._potential_fn = potential_fn
        tensors = {name: _as_float_tensor(name, value) for name, value in initial_params.items()}
        self.device = next(iter(tensors.values())).device
        self.constrained = self.unconstrained = Layout(
            {name: tensor.shape for name, tensor in tensors.items()},
            {name: tensor.dtype for name, tensor in tensors.items()},
            self.device,
        )
        self._start = self.unconstrained.checked_pack(tensors, "initial_params").detach()
        with suppress(*FAILED_EVALUATION), naming_mistakes(), torch.no_grad():
            seeding = refuse_hidden_draws(
                lambda: [self.evaluate(self.draw_start())[0]], potential_fn
            )
            self._potential_fn = seeding.steadied(potential_fn)

    def evaluate(self, position: Tensor) -> Evaluation:
        with running():  # a potential made by initialize_model runs a Pyro model
            potential = self._potential_fn(self.unconstrained.unpack(continuous(position)))
        if not isinstance(potential, Tensor):
            potential = torch.tensor(potential, dtype=torch.float64, device=self.device)
        if potential.numel() != 1:
            raise ModelError(
                f"potential_fn returned shape {tuple(potential.shape)}. Sum it to one number."
            )
        return Evaluation(-potential.double().reshape(()), position.new_zeros(()), position)

    def unconstrain(self, values: Tensor) -> Tensor:
        return values

    def draw_start(self) -> Tensor:
        return self._start.clone()

    def draw_dispersed(self, count: int) -> Tensor:
        """Draw widely spread positions.

        Even rows are uniform on (-2, 2); odd ones are spread as widely around the start.
        """
        starts = self._draw_uniform(count)
        starts[1::2] += self._start
        return starts

    def explain(self, position: Tensor) -> str:
        def terms_at(position: Tensor) -> list[tuple[str, Tensor]]:
            return [("potential_fn", self.evaluate(position).log_density)]

        return explain(terms_at, self.unconstrained, position)


def _of_placeholder(params: dict[str, Tensor]) -> Tensor:
    return params[PLACEHOLDER].square() / 2


def _as_float_tensor(name: str, value: Any) -> Tensor:
    try:
        tensor = as_tensor(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ModelError(f"initial_params[{name!r}] must be a tensor of numbers: {error}") from None
    return tensor if tensor.is_floating_point() else tensor.to(torch.get_default_dtype())
