import os
from functools import partial

import pytest
import torch

from .threads import on_small_stack


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    """``STACK_KB=512`` runs each test on a thread with a stack of that size."""
    if kilobytes := os.environ.get("STACK_KB"):
        pyfuncitem.obj = partial(on_small_stack, int(kilobytes), pyfuncitem.obj)
    return (yield)


@pytest.fixture(autouse=True)
def float64_and_a_seed():
    previous = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    yield
    torch.set_default_dtype(previous)
