"""Runs each kernel, and picks the one that the others are held to."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pyro.infer import NUTS

from .. import kernels as ours
from .. import options
from ..kernels import SGLD, SIR, Langevin, MetropolisHastings, PlainLangevin
from ..target.program import Program
from .agreement import is_short
from .entry import Entry, Settings, enter
from .result import Comparison

_DEFAULT_KERNELS = (MetropolisHastings, Langevin, SIR, NUTS, ours.NUTS)


def compare(
    model: Callable[..., Any],
    *args: Any,
    kernels: Sequence[Any] | Mapping[str, Any] = _DEFAULT_KERNELS,
    reference: str | None = None,
    num_samples: int = 1000,
    warmup_steps: int | None = None,
    num_chains: int = 2,
    disable_progbar: bool = False,
    **kwargs: Any,
) -> Comparison:
    """Run several kernels on ``model(*args, **kwargs)``, one chain at a time, and compare them.

    A kernel that fails gets a row with the reason. Warnings about the draws become notes under the
    table. The arguments not described here are those of ``MCMC``.

    >>> import pyro, pyro.distributions as dist
    >>> from pyro_samplers import SIR, Langevin, compare
    >>> def model():
    ...     pyro.sample("rate", dist.Gamma(3.0, 2.0))
    >>> result = compare(model, kernels=[Langevin, SIR], disable_progbar=True)
    >>> bool(result.to_dataframe().loc["SIR", "agrees"])
    True

    Args:
        kernels: A list, or a dict by label, of kernels: classes, instances, or functions from the
            model to a kernel. The default is ``MetropolisHastings``, ``Langevin``, ``SIR``,
            Pyro's ``NUTS`` and ours, which beside Pyro's has the label "NUTS (ours)".
        reference: The label of the kernel that the others are held to. The default is Pyro's NUTS.
            If that is absent, fails, is wrong for this model or mixes poorly, it is an exact kernel
            that does better, ``Langevin`` first.
    """
    options.function("model", model)
    labelled = _labelled(kernels)
    if reference is not None:
        options.one_of("reference", reference, labelled)
    draws = options.count("num_samples", num_samples, least=8)
    warmup = draws if warmup_steps is None else options.count("warmup_steps", warmup_steps, least=0)
    settings = Settings(draws, warmup, options.count("num_chains", num_chains), disable_progbar)
    entries = {}
    for label, kernel in labelled.items():
        if not disable_progbar:
            print(label, file=sys.stderr)  # above its bar
        entries[label] = enter(kernel, Program(model, args, kwargs), settings, label == reference)
    return Comparison(entries, _reference(entries, reference))


def _labelled(kernels: Any) -> dict[str, Any]:
    if isinstance(kernels, Mapping):
        labelled = {str(label): kernel for label, kernel in kernels.items()}
    else:
        labelled = {}
        given = kernels if isinstance(kernels, list | tuple) else [kernels]
        makers = [getattr(kernel, "func", kernel) for kernel in given]  # of a partial
        kinds: list[Any] = [
            maker if hasattr(maker, "__name__") else type(maker) for maker in makers
        ]
        for kernel, maker in zip(given, kinds, strict=True):
            is_twin = maker is ours.NUTS and NUTS in kinds
            label = name = "NUTS (ours)" if is_twin else maker.__name__
            number = 1
            while label in labelled:
                number += 1
                label = f"{name} {number}"
            labelled[label] = kernel
    if not labelled or not all(callable(kernel) for kernel in labelled.values()):
        raise ValueError(f"kernels must be a list such as [Langevin, NUTS], not {kernels!r}.")
    return labelled


def _reference(entries: Mapping[str, Entry], asked: str | None) -> str | None:
    ran = {label: entry for label, entry in entries.items() if entry.mcmc is not None}

    def distrust(label: str) -> tuple[bool, ...]:
        entry = ran[label]
        kernel = entry.mcmc.kernel
        is_biased = isinstance(kernel, PlainLangevin | SGLD)
        is_weak = is_short(entry.elements), entry.is_doubtful
        # Of ours, Langevin is the least likely to miss a narrow region with no sign of it.
        is_other = not isinstance(kernel, NUTS), not isinstance(kernel, Langevin)
        return label != asked, entry.is_wrong, is_biased, *is_weak, *is_other

    return min(ran, key=distrust, default=None)
