"""Lets set-up try autograd on a model, however the user runs it or made its data."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_any_only, tree_map_only

PyTree = TypeVar("PyTree")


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
