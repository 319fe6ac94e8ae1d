"""Common mistakes in a model's shapes and types, put into words at set-up."""

import itertools
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from pyro.poutine.indep_messenger import IndepMessenger
from torch import Tensor

from ..constraints.supports import is_users
from ..errors import ModelError
from ..latent import float_tensors
from ..site import Site, pad_right

_LIBRARIES = {"pyro_samplers", "torch", "pyro", "numpy", "pandas", *sys.stdlib_module_names}
_NOT_A_TENSOR = re.compile(
    r"Series|DataFrame|ndarray|[Nn]um[Pp]y|must all be instances of|can't multiply sequence"
    r"|tensors of a single element can be converted to an index|'Tensor' and 'list'|not list"
)
_OTHER_DTYPE = re.compile(r"(?i)(type|implemented).*(bfloat16|half|double.*float|float.*double)")


def refuse_misshapen_data(site: Site) -> None:
    """Raise unless each datum meets one distribution, or the repeats look intended."""
    if site.is_latent or site.is_factor or site.is_deterministic:
        return
    if not isinstance(site.value, Tensor) or not hasattr(site.fn, "batch_shape"):
        return
    data, event = tuple(site.value.shape), tuple(site.core.event_shape)
    mask = getattr(pad_right(site.mask, len(event)), "shape", ())
    subject = f"The data observed at site {site.name!r} have shape {data}, and its distribution"
    subject += f" {tuple(site.shape)}" + (f" with a mask of {tuple(mask)}" if mask else "")
    shapes = [shape[::-1] for shape in (data, site.shape, mask)]
    # For each axis from the right, the sizes of the data, the distribution and the mask.
    sizes = dict(enumerate(itertools.zip_longest(*shapes, fillvalue=1)))
    if any(len(set(along) - {1}) > 1 for along in sizes.values()) and not is_users(
        type(site.core).log_prob
    ):
        raise ModelError(f"{subject}, which do not match. Check the sizes of the data and plates.")
    event_dims = len(site.fn.event_shape)
    frames = [frame for frame in site.msg["cond_indep_stack"] if frame.dim is not None]
    declared = {event_dims - 1 - frame.dim for frame in frames}
    declared |= {axis for axis in range(event_dims) if sizes[axis][1] > 1}
    repeats = {axis: max(others) for axis, (own, *others) in sizes.items() if own == 1}
    for (axis, count), (other, (own, *_)) in itertools.product(repeats.items(), sizes.items()):
        is_crossed = count == own and not {axis, other} <= declared
        if count > 1 and own > 1 and (is_crossed or axis < len(event)):
            raise ModelError(
                f"{subject}, so each datum would count {count} times. Give them the same shape, "
                "as with squeeze(-1). If that is meant, expand the data."
            )


def refuse_half_precision(site: Site) -> None:
    for tensor in float_tensors([site.core]):
        if tensor.element_size() < 4:
            raise ModelError(
                f"The distribution of site {site.name!r} has parameters in {tensor.dtype}, which "
                "is too coarse for a log density. Convert the data behind them with float()."
            )


def refuse_empty_plate(error: Exception) -> None:
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    if frame.f_code is IndepMessenger.__init__.__code__:
        raise ModelError(
            f"Plate {frame.f_locals['name']!r} has size 0, which Pyro does not allow. Check "
            "whether its data are empty, and skip the plate if that is meant."
        ) from error


@contextmanager
def naming_mistakes() -> Iterator[None]:
    """Say where the model met data that torch cannot take. Other exceptions pass as they are."""
    try:
        yield
    except ModelError:
        raise
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:
        frames = list(traceback.walk_tb(error.__traceback__))
        packages = [frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in frames]
        own = [at for at, name in zip(frames, packages, strict=True) if name not in _LIBRARIES]
        if own and ("pandas" in packages or _NOT_A_TENSOR.search(str(error))):
            cause = (
                "It seems to compute with a pandas object, a NumPy array or a list where torch "
                "needs a tensor. Convert such data with torch.as_tensor(numpy.array(data))."
            )
        elif own and _OTHER_DTYPE.search(str(error)):
            cause = (
                "Its tensors seem to differ in dtype. Convert the data with float(), or use "
                f"float64 for data and priors alike; the default is {torch.get_default_dtype()}."
            )
        else:
            raise
        frame, line = own[-1]
        place = f"{frame.f_code.co_filename}, line {line}"
        raise ModelError(f"The model failed at {place}, with {error!r}. {cause}") from error
