"""These tests run on a GPU if there is one, or with DEVICE=standin on a stand-in for one."""

import os

import pytest
import torch

from tests.device import stand_in

DEVICE = os.getenv("DEVICE", "cuda")
if DEVICE == stand_in.NAME:
    stand_in.install()


@pytest.fixture
def device():
    if DEVICE == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    return torch.device(DEVICE, 0)


@pytest.fixture
def as_default(device):
    torch.set_default_device(device)
    yield
    torch.set_default_device(None)
