"""The back end of a run, and the one way in which a run falls back to another."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from ..compiler import CompilerFault, NotCompilable, require_native_code
from ..target import ModelError, Target

Result = TypeVar("Result")

BACKENDS = ("auto", "native", "torch")
#: The remedies. Each slows a run, so a model gets it only once it has shown the need.
PRECISE, STRONG_ZEROS, TORCH_LOOPS = "precise", "strong zeros", "torch loops"


class Restart(Exception):
    """The run has to begin again with a remedy, which is the exception's argument."""


class Backend(NamedTuple):
    """How a run computes, and why."""

    is_native: bool
    reason: str
    remedies: tuple[str, ...] = ()
    is_required: bool = False  #: whether the user asked for native code, and nothing else
    #: Whether the sampler's loops are compiled even if the model is not, and then call it back.
    may_call_back: bool = False

    @staticmethod
    def first(requested: str, target: Target) -> Backend:
        """The one to try first, given the user's ``backend``."""
        if requested == "torch":
            return Backend(False, 'backend="torch" was asked for')
        native = Backend(True, "the model and the transition compile", (), requested == "native")
        if target.device.type == "cpu":
            return native._replace(may_call_back=True)
        return native.after(NotCompilable(f"its tensors are on {target.device}"))

    @property
    def name(self) -> str:
        return "native" if self.is_native else "torch"

    @property
    def calls_back(self) -> bool:
        """Whether the model runs in torch, inside native loops."""
        return self.may_call_back and not self.is_native and TORCH_LOOPS not in self.remedies

    @property
    def explanation(self) -> str:
        is_slowed = PRECISE in self.remedies and not self.is_native
        reason = self.reason + self.calls_back * "; the sampler's native loops call it back"
        return reason + is_slowed * "; it computes in float64, as float32 is too coarse"

    def can_avoid(self, error: BaseException) -> bool:
        return isinstance(error, Restart) or (isinstance(error, NotCompilable) and self.is_native)

    def after(self, error: BaseException) -> Backend:
        """The back end that avoids an error."""
        if isinstance(error, Restart):
            return self._replace(remedies=self.remedies + error.args)
        reason = f"the model or proposal cannot be compiled: {error}"
        if self.is_required:
            raise ModelError(f'backend="native" failed, as {reason}. Use backend="auto".') from None
        try:
            require_native_code()
        except NotCompilable:
            return Backend(False, reason, self.remedies)
        # By its text, as that is what a checkpoint keeps of the error.
        is_trusted = self.may_call_back and CompilerFault.BLAME not in reason
        return Backend(False, reason, self.remedies, may_call_back=is_trusted)


def falling_back(work: Callable[[Backend], Result], backend: Backend) -> Result:
    """Call ``work``, and again on another back end after each error that one can avoid."""
    while True:
        try:
            return work(backend)
        except (NotCompilable, Restart) as error:
            if not backend.can_avoid(error):
                raise
            backend = backend.after(error)
