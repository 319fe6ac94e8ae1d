"""The base of every kernel. It keeps the contract of Pyro's drivers."""

from __future__ import annotations

import inspect
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import pyro
from pyro.infer.autoguide.initialization import init_to_uniform
from pyro.infer.mcmc.mcmc_kernel import MCMCKernel

from .. import options
from ..chains.chain import Chain
from ..compiler import CompilerFault
from ..diagnostics.warning import warn
from ..target import Layout, listed
from ..transitions import Stats, Transition, responds
from ..warmup import WarmUp
from ..warmup.flows import FlowWarmUp
from .coverage import coverage_concerns
from .feed import Feed, Sites
from .plan import Params, Plan
from .run import concerns, verify
from .transforms import refuse_transforms, transforms_of_driver

BACKENDS = ("auto", "native", "torch")


class Kernel(MCMCKernel, options.Configured):
    """A subclass defines ``transition``, and sets ``needs_gradient`` if it does.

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
            mapped back through them.

    Attributes:
        backend: After a run, "native" or "torch".
        backend_reason: Why.
    """

    needs_gradient = False
    #: Whether to take discrete latents. They are swept between the kernel's own transitions.
    takes_discrete = False
    #: Whether the transition moves just ``plan.sites``, rather than all of ``plan.example``.
    picks_sites = False
    #: Whether those may be discrete.
    moves_discrete = False
    #: Whether walks tailored to the model follow each of its transitions.
    interweaves = False
    #: Whether warm-up adds a walk for any heavy tails that it finds.
    stretches = False
    #: Whether ``Gibbs`` may use it for some of the sites.
    fits_in_block = True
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
        if unknown:
            raise TypeError(
                f"{type(self).__name__} has no option {listed(unknown)}. Leave it out, or use one "
                f"of {listed(_option_names(type(self)), limit=20)}."
            )
        if (model is None) == (potential_fn is None):
            raise ValueError("Give exactly one of model and potential_fn.")
        for name, given in ("model", model), ("potential_fn", potential_fn):
            if given is not None and not callable(given):
                raise ValueError(f"{name} must be callable, not {given!r}.")
        if not callable(init_strategy):
            raise ValueError(f"init_strategy must be callable, not {init_strategy!r}.")
        if transforms is not None and (model is not None or not isinstance(transforms, Mapping)):
            raise ValueError(
                "transforms must be a dict, and goes only with potential_fn. A model's follow from "
                "its supports; change them with poutine.reparam."
            )
        if backend not in BACKENDS:
            raise ValueError(f"backend must be one of {listed(BACKENDS)}, not {backend!r}.")
        self.model: Any = model
        self.potential_fn: Any = potential_fn
        self.init_strategy = init_strategy
        self.thinning = options.count_or_auto("thinning", thinning)
        self.backend = self.requested_backend = backend
        self.backend_reason = "it has not run yet"
        # A model's draws leave on its own scale, because a support may depend on other latents.
        self.transforms = dict(transforms or {})
        self.given_params: Params | None = None
        self._save_params: list[str] | None = None
        self._feed: Feed | None = None

    @abstractmethod
    def transition(self, plan: Plan) -> Transition:
        """Build the transition, before any tuning, around ``plan.density``."""

    def warm_up_of(self, plan: Plan, chain: Chain, steps: int) -> WarmUp:
        """The warm-up of one chain. Only here may it draw from torch's generator."""
        if responds(plan.transition, "trained"):
            starts = plan.target.draw_dispersed(min(8 + steps // 16, 512))
            return FlowWarmUp(chain, plan.means(steps), starts)
        return WarmUp(chain, plan.means(steps))

    def diagnostics_of(self, transition: Any) -> dict[str, Any]:
        """Diagnostics of the kernel's own, as plain numbers and lists."""
        return {}

    def check(self, transition: Any) -> None:
        """Raise if the draws just made must not be returned."""

    def step_size_of(self, transition: Any) -> float | None:
        """For the diagnostics, if the kernel has a step size."""
        return None

    def concerns(self, transitions: Sequence[Any], totals: Stats) -> list[str]:
        """Warnings of the kernel's own, from each chain's transition and the summed statistics."""
        return []

    @property
    def initial_params(self) -> Params | None:
        """Set on the unconstrained scale, as for NUTS. After ``setup`` it reads as draws do."""
        return self._feed.start if self._feed else self.given_params

    @initial_params.setter
    def initial_params(self, params: Params | None) -> None:
        self.given_params, self._feed = params, None

    @property
    def save_params(self) -> list[str]:
        """Sorted, since Pyro packs draws in this order and unpacks them in sorted order."""
        if self._save_params is not None:
            return self._save_params
        if self._feed is None:
            raise AttributeError("save_params")
        return list(self._feed.layout.shapes)

    @save_params.setter
    def save_params(self, names: Iterable[str] | None) -> None:
        self._save_params = sorted_names(names)

    def setup(self, warmup_steps: int, *args: Any, **kwargs: Any) -> None:
        self._feed = None
        warmup_steps = options.count("warmup_steps", warmup_steps, least=0)
        plan = Plan(self, args, kwargs, self.given_params)
        check_saved(self._save_params, plan.target.constrained)
        feed = Feed(plan, self.given_params, warmup_steps)
        if self.model is not None:
            refuse_transforms(transforms_of_driver(self) or self._driver_transforms, feed.start)
        self._feed = feed

    def sample(self, params: Params) -> Sites:
        """Move from ``params``, which are on the sites' own scale."""
        if self._feed is None:
            raise RuntimeError("Call setup(warmup_steps, *args) before sample.")
        return self._feed.after(params)

    def logging(self) -> dict[str, Any]:
        """Nothing: Pyro encodes and formats this at every step, even with its bar off."""
        return {}

    def diagnostics(self) -> dict[str, Any]:
        if self._feed is None:
            return {}
        run, count = self._feed.run, max(self._feed.served, 0)
        try:
            verify(run.plan.problem, [run.history])
        except CompilerFault as error:
            raise RuntimeError(f'The draws are wrong: {error}. Use backend="torch".') from None
        warn(coverage_concerns(run, count) + concerns([run], count))
        return run.report(count)

    def cleanup(self) -> None:
        self._feed = None

    def __getstate__(self) -> dict[str, Any]:
        """Compiled code stays behind. Parameters go along, since a spawned process has none."""
        carried: dict[str, Any] = {"_store": pyro.get_param_store().get_state()}
        if transforms := transforms_of_driver(self):
            carried["_driver_transforms"] = transforms
        return {**self.__dict__, "_feed": None, **carried}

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
