"""The base of every kernel. It keeps the contract of Pyro's drivers."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import pyro
from pyro.infer.autoguide.initialization import init_to_uniform
from pyro.infer.mcmc.mcmc_kernel import MCMCKernel

from .. import options
from ..chains.backend import BACKENDS
from ..chains.state import ChainState
from ..compiler import CompilerFault
from ..diagnostics.warning import warn
from ..target import Layout, Sites, listed
from .algorithm import Algorithm
from .buffer import DrawBuffer
from .checks import verify, warnings_of
from .drivers import driver_of, refuse_transforms, restore_integers, transforms_of_driver
from .plan import Params
from .report import history_report, tuning_report
from .sampler import Sampler, build_sampler

#: Arguments of Pyro's ``HMC`` and ``NUTS`` that every kernel takes. They change only how fast a
#: chain is, so they have no effect on a kernel that does not name them as its own.
_SPEED_OPTIONS = {"jit_compile", "jit_options", "ignore_jit_warnings", "max_plate_nesting"}
_SPEED_OPTIONS |= {"max_tree_depth", "full_mass", "use_multinomial_sampling", "trajectory_length"}


class Kernel(Algorithm, MCMCKernel, options.Configured):
    """The base of every kernel, which keeps the contract of Pyro's drivers.

    A subclass defines ``transition``, and sets ``needs_gradient`` if that uses the gradient.
    Arguments of Pyro's ``NUTS`` and ``HMC`` that only tune their speed, such as ``jit_compile``,
    are accepted and have no effect.

    Args:
        model: A Pyro model.
        potential_fn: Instead of a model, minus the log density of a dict of tensors. It needs
            ``initial_params`` in ``MCMC``.
        thinning: Transitions for each draw. With "auto", warm-up picks enough, up to 1024, to make
            draws nearly independent. 1 gives the textbook chain.
        backend: "native" compiles the model and the transition, "torch" calls them, and "auto"
            compiles if it can.
        init_strategy: One of Pyro's, as for NUTS.
        transforms: With ``potential_fn``, those that ``initialize_model`` gave with it. Draws are
            mapped back through them. With a model, they give the scale of ``initial_params``.

    Attributes:
        backend: The back end of the last run, "native" or "torch".
        backend_reason: Why that back end was chosen, with the line of the model that prevented
            compiling.
    """

    _driver_transforms: Mapping[str, Any] = {}  # in a process that Pyro has spawned

    def __init__(
        self,
        model: Callable[..., Any] | None = None,
        potential_fn: Callable[..., Any] | None = None,
        *,
        thinning: int | str = "auto",
        backend: str = "auto",
        init_strategy: Callable[..., Any] = init_to_uniform,
        transforms: Mapping[str, Any] | None = None,
        **unknown: Any,
    ) -> None:
        if unknown := {name: x for name, x in unknown.items() if name not in _SPEED_OPTIONS}:
            raise TypeError(
                f"{type(self).__name__} has no option {listed(unknown)}. Leave it out, or use one "
                f"of {listed(_option_names(type(self)), limit=20)}."
            )
        if (model is None) == (potential_fn is None):
            raise ValueError("Give exactly one of model and potential_fn.")
        name, given = ("potential_fn", potential_fn) if model is None else ("model", model)
        options.function(name, given)
        self.model, self.potential_fn = model, potential_fn
        self.init_strategy = options.function("init_strategy", init_strategy)
        if transforms is not None and not isinstance(transforms, Mapping):
            raise ValueError(f"transforms must be a dict from site names, not {transforms!r}.")
        self.thinning = options.count_or_auto("thinning", thinning)
        self.backend = self.requested_backend = options.one_of("backend", backend, BACKENDS)
        self.backend_reason = "it has not run yet"
        self.given_transforms = None if transforms is None else dict(transforms)
        self.given_params: Params | None = None
        self._save_params: list[str] | None = None
        self._buffer: DrawBuffer | None = None

    @property
    def transforms(self) -> Mapping[str, Any]:
        """The transforms that a driver is to map draws back through.

        A model's draws leave on its own scale, because a support may depend on other latents.
        """
        restore_integers(driver_of(self))  # with chains in processes, this is all that it asks
        return self.given_transforms or {} if self.model is None else {}

    @transforms.setter
    def transforms(self, transforms: Mapping[str, Any] | None) -> None:
        self.given_transforms = transforms

    @property
    def initial_params(self) -> Params | None:
        """The start, set unconstrained as for NUTS. After ``setup`` it reads as draws do."""
        return self._buffer.start if self._buffer else self.given_params

    @initial_params.setter
    def initial_params(self, params: Params | None) -> None:
        self.given_params, self._buffer = params, None

    @property
    def save_params(self) -> list[str]:
        """The sites to keep, sorted: Pyro packs draws in this order and unpacks them sorted."""
        if self._save_params is not None:
            return self._save_params
        if self._buffer is None:
            raise AttributeError("save_params")
        return list(self._buffer.layout.shapes)

    @save_params.setter
    def save_params(self, names: Iterable[str] | None) -> None:
        self._save_params = sorted_names(names)

    def setup(self, warmup_steps: int, *args: Any, **kwargs: Any) -> None:
        self._buffer = None
        warmup_steps = options.count("warmup_steps", warmup_steps, least=0)
        sampler = build_sampler(self, args, kwargs, self.given_params)
        check_saved(self._save_params, sampler.plan.target.drawn)
        buffer = DrawBuffer(sampler, self.given_params, warmup_steps)
        if self.model is not None:
            refuse_transforms(transforms_of_driver(self) or self._driver_transforms, buffer.start)
        restore_integers(driver_of(self))
        self._buffer = buffer

    def sample(self, params: Params) -> Sites:
        """Move from ``params``, which are on the sites' own scale."""
        if self._buffer is None:
            raise RuntimeError("Call setup(warmup_steps, *args) before sample.")
        draw = self._buffer.after(params)
        if self._buffer.served in (0, 1):  # at the end of warm-up, or of none
            self.note_tuning(self._buffer.sampler, self._buffer.chain)
        return draw

    @property
    def _potential_energy_last(self) -> Any:
        """The potential at the last draw, which the hooks of Pyro's own examples read."""
        return self._buffer.potential_energy() if self._buffer else None

    def clear_cache(self) -> None:
        """Do nothing, as ``sample`` sees for itself whether ``params`` have changed."""

    def note_tuning(self, sampler: Sampler, chain: ChainState) -> None:
        """Keep what a user may read of a chain's tuning after the run."""

    def logging(self) -> dict[str, Any]:
        """Report nothing, as Pyro formats this at every step, even with its bar off."""
        return {}

    def diagnostics(self) -> dict[str, Any]:
        if self._buffer is None:
            return {}
        sampler, chain = self._buffer.sampler, self._buffer.chain
        count = max(self._buffer.served, 0)
        try:
            verify(sampler.plan.compiled, [chain])
        except CompilerFault as error:
            raise RuntimeError(f'The draws are wrong: {error}. Use backend="torch".') from None
        warn(warnings_of(sampler, [chain], count))
        return history_report(chain.history, count, tuning_report(sampler, chain, False))

    def cleanup(self) -> None:
        self._buffer = None

    def __getstate__(self) -> dict[str, Any]:
        """Pickle without compiled code, and with the parameters, which a spawned process lacks."""
        carried: dict[str, Any] = {"_store": pyro.get_param_store().get_state()}
        if transforms := transforms_of_driver(self):
            carried["_driver_transforms"] = transforms
        return {**self.__dict__, "_buffer": None, **carried}

    def __setstate__(self, state: dict[str, Any]) -> None:
        store, carried = pyro.get_param_store(), state.pop("_store")
        if not store.keys():
            store.set_state(carried)
        self.__dict__.update(state)


def _option_names(kernel_class: type) -> list[str]:
    names = [
        parameter.name
        for base in kernel_class.__mro__
        if issubclass(base, Kernel) and "__init__" in vars(base)
        for parameter in inspect.signature(base).parameters.values()
        if parameter.default is not parameter.empty
    ]
    return [name for name in dict.fromkeys(names) if name not in ("model", "potential_fn")]


def sorted_names(names: Iterable[str] | None) -> list[str] | None:
    if names is None:
        return None
    return [names] if isinstance(names, str) else sorted(set(names))


def check_saved(names: Sequence[str] | None, layout: Layout) -> None:
    if unknown := [name for name in names or () if name not in layout.shapes]:
        raise ValueError(
            f"save_params names {listed(unknown)}. The latent sites are {listed(layout.shapes)}; "
            "to_arviz adds the deterministic ones."
        )
