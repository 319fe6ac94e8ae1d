"""Runs each kernel, and picks the one that the others are held to."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pyro.infer import NUTS
from tqdm.auto import tqdm

from .. import options
from ..kernels import SGLD, SIR, Langevin, MetropolisHastings, PlainLangevin
from ..target import listed
from .entry import Entry, enter
from .result import Comparison

_DEFAULT_KERNELS = (MetropolisHastings, Langevin, SIR, NUTS)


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
            model to a kernel. The default is ``MetropolisHastings``, ``Langevin``, ``SIR`` and
            Pyro's ``NUTS``.
        reference: The label of the kernel that the others are held to. The default is NUTS, or the
            first exact kernel that ran if NUTS is absent, fails or is wrong for this model.
    """
    if not callable(model):
        raise ValueError(f"model must be callable, not {model!r}.")
    labelled = _labelled(kernels)
    if reference is not None and reference not in labelled:
        raise ValueError(f"reference must be one of {listed(labelled)}, not {reference!r}.")
    draws = options.count("num_samples", num_samples, least=8)
    warmup = draws if warmup_steps is None else options.count("warmup_steps", warmup_steps, least=0)
    sizes = draws, warmup, options.count("num_chains", num_chains)
    entries = {}
    for label, kernel in labelled.items():
        steps = (draws + warmup) * num_chains
        with tqdm(total=steps, desc=label, leave=False, disable=disable_progbar) as bar:
            entries[label] = enter(kernel, model, args, kwargs, sizes, bar.update)
    return Comparison(entries, _reference(entries, reference))


def _labelled(kernels: Any) -> dict[str, Any]:
    if isinstance(kernels, Mapping):
        labelled = {str(label): kernel for label, kernel in kernels.items()}
    else:
        labelled = {}
        for kernel in kernels if isinstance(kernels, list | tuple) else [kernels]:
            maker = getattr(kernel, "func", kernel)  # of a partial
            label = name = getattr(maker, "__name__", type(maker).__name__)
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
        is_nuts = isinstance(kernel, NUTS)
        return label != asked, entry.is_wrong, is_biased, not is_nuts, bool(entry.notes)

    return min(ran, key=distrust, default=None)
