"""Puts our kernels into library functions that build Pyro's ``NUTS`` themselves."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeVar
from unittest.mock import patch

import pyro.infer

from ..kernels import Kernel, Langevin
from .mcmc import MCMC

Result = TypeVar("Result")


def with_kernel(
    function: Callable[..., Result], kernel: type[Kernel] = Langevin, **options: Any
) -> Callable[..., Result]:
    """A library's function that uses our kernel and driver where it would use Pyro's ``NUTS``.

    During each call, the names ``NUTS`` and ``MCMC`` in the function's module stand for ours, on
    every thread. For a class or a method, so they do in the modules of its base classes.

    Args:
        function: One that builds ``NUTS``, such as ``HMCForecaster`` or a compartmental model's
            ``fit_mcmc``.
        kernel: A class of ours.
        options: For the kernel. They override those that the library gives.
    """
    if not (isinstance(kernel, type) and issubclass(kernel, Kernel)):
        raise ValueError(f"kernel must be a class of ours, such as Langevin, not {kernel!r}.")
    owner = type(function.__self__) if inspect.ismethod(function) else function
    modules = map(inspect.getmodule, getattr(owner, "__mro__", [owner]))
    users = [x for x in modules if getattr(x, "NUTS", None) is pyro.infer.NUTS]
    if not users:
        raise ValueError(
            f"The module of {function!r} does not import Pyro's NUTS by that name. Pass the "
            "function that builds the kernel."
        )

    def make_kernel(*args: Any, **kwargs: Any) -> Kernel:
        return kernel(*args, **(kwargs | options))

    def call(*args: Any, **kwargs: Any) -> Result:
        with ExitStack() as stack:
            for module in users:
                stack.enter_context(patch.object(module, "NUTS", make_kernel))
                if getattr(module, "MCMC", None) is pyro.infer.MCMC:
                    stack.enter_context(patch.object(module, "MCMC", MCMC))
            return function(*args, **kwargs)

    return call
