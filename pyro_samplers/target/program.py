"""Runs a Pyro model alone, passing each sample statement to a callback."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, TypeVar

import pyro
import torch
from pyro.ops.integrator import _EXCEPTION_HANDLERS
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import _DIM_ALLOCATOR, _PYRO_STACK
from pyro.poutine.subsample_messenger import _Subsample
from torch import Tensor
from torch.distributions import Distribution
from torch.utils._pytree import tree_any_only, tree_map_only

from ..compiler import PYTHON_LOCK
from .errors import FAILED_EVALUATION, ModelError
from .patches.replacements import rounding_less
from .site import Site

#: Held while a model runs, because Pyro's handler stack and validation flags are global.
PYRO_LOCK = PYTHON_LOCK
PyTree = TypeVar("PyTree")


class StopModel(BaseException):
    """The signal of a callback that has seen enough.

    A model's ``except Exception`` lets it pass.
    """


class _SubsamplingError(ModelError, NotImplementedError):
    """The refusal of a subsampled plate, which is also of the type that Pyro's NUTS raises."""


class _NeverValidate:
    """A descriptor that turns validation off for every distribution.

    It outranks an instance's own flag, which ``expand`` copies from the default of its day.
    """

    def __get__(self, instance: Any, owner: type | None = None) -> bool:
        return False

    def __set__(self, instance: Any, value: bool) -> None:
        vars(instance)["_validate_args"] = value


@contextmanager
def isolated() -> Iterator[None]:
    """Hold the lock, hide the caller's handlers and plates, and turn validation off.

    The functions in ``replacements`` are in force too.
    """
    with PYRO_LOCK:
        handlers, plates = _PYRO_STACK[:], _DIM_ALLOCATOR._stack
        torch_validates = vars(Distribution)["_validate_args"]
        _PYRO_STACK.clear()
        _DIM_ALLOCATOR._stack = []
        try:
            with pyro.validation_enabled(False), rounding_less():
                Distribution._validate_args = _NeverValidate()  # type: ignore[assignment]
                yield
        finally:
            _PYRO_STACK[:], _DIM_ALLOCATOR._stack = handlers, plates
            Distribution._validate_args = torch_validates


def is_isolated() -> bool:
    """Whether a model or a potential function is being run by this package."""
    return isinstance(vars(Distribution)["_validate_args"], _NeverValidate)


@contextmanager
def running() -> Iterator[None]:
    """Isolate a model. What ``register_exception_handler`` claims becomes a failed evaluation."""
    with isolated():
        try:
            yield
        except (ModelError, *FAILED_EVALUATION):
            raise
        except Exception as error:
            if any(claims(error) for claims in _EXCEPTION_HANDLERS.values()):
                raise ArithmeticError(repr(error)) from error
            raise


class Program(NamedTuple):
    """A model with its arguments. Sites that are ``held`` at a value count as observed."""

    model: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    held: Mapping[str, torch.Tensor] = {}

    def run(
        self, on_site: Callable[[Site], None], inner: Messenger | None = None, scores: bool = True
    ) -> None:
        """Run the model. ``on_site`` sees each site after all other handlers, ``inner`` too.

        If it ``scores``, it gives every latent a value and draws no data, so a scan may compile.
        """
        with running(), suppress(StopModel):
            _PYRO_STACK.append(SiteMessenger(on_site, self.held, scores))
            if inner is not None:
                _PYRO_STACK.append(inner)
            self.model(*self.args, **self.kwargs)


class SiteMessenger(Messenger):
    def __init__(
        self, on_site: Callable[[Site], None], held: Mapping[str, Any], scores: bool
    ) -> None:
        self._on_site, self._held, self.scores = on_site, held, scores

    def hold(self, msg: Any) -> None:
        if msg["name"] in self._held:
            msg["value"], msg["is_observed"] = self._held[msg["name"]], True

    def _process_message(self, msg: Any) -> None:
        if msg["type"] != "sample":
            return
        fn = msg["fn"]
        if not isinstance(fn, _Subsample):
            self.hold(msg)
            self._on_site(Site(msg))
        elif msg["value"] is None and fn.subsample_size is not None and fn.subsample_size < fn.size:
            raise _SubsamplingError(
                f"Plate {msg['name']!r} subsamples {fn.subsample_size} of {fn.size} entries, so "
                "the density differs from call to call. Remove subsample_size to use all the data, "
                "or use SGLD, which samples approximately from minibatches."
            )

    def _postprocess_message(self, msg: Any) -> None:
        # Parameters stay fixed. Those of pyro.module ("$$$") can be written back into the user's
        # module, so they must remain the same objects.
        if msg["type"] == "param" and torch.is_tensor(msg["value"]):
            if "$$$" not in (msg["name"] or ""):
                msg["value"] = msg["value"].detach()


@contextmanager
def trying_autograd() -> Iterator[None]:
    """A context without torch's warning about ``float`` of a latent that has a gradient.

    The model's author did not ask for the gradient.
    """
    with torch.inference_mode(False), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Converting a tensor with requires_grad")
        yield


def fit_for_autograd(arguments: PyTree) -> PyTree:
    """The argument with its tensors from inference mode copied, as autograd refuses them."""
    if not tree_any_only(Tensor, Tensor.is_inference, arguments):
        return arguments
    return tree_map_only(Tensor, lambda x: x.clone() if x.is_inference() else x, arguments)
