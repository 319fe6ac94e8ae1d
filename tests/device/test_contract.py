"""The contract suite, with the device as torch's default."""

import pytest

from tests.kernels import test_contract as contract
from tests.kernels.test_contract import kernel_class, make, sequential_chains  # noqa: F401

# A GPU does not survive a fork.
vars().update(
    (name, test)
    for name, test in vars(contract).items()
    if name.startswith("test_") and name != "test_parallel_chains"
)
pytestmark = [contract.pytestmark, pytest.mark.usefixtures("backend")]


@pytest.fixture
def backend(device, as_default, monkeypatch):
    monkeypatch.setattr(contract, "Y", contract.Y.to(device))
    return "torch"
