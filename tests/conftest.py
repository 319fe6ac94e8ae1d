import pyro
import pytest
import torch

from pyro_samplers.compiler import native

pytest.register_assert_rewrite("tests.checks")
torch.set_num_threads(1)  # the tensors are tiny, and a thread pool does not survive a fork


@pytest.fixture(autouse=True)
def fresh_global_state():
    dtype = torch.get_default_dtype()
    pyro.clear_param_store()
    pyro.set_rng_seed(0)
    pyro.enable_validation(True)  # importing zuko turns it off
    yield
    torch.set_default_dtype(dtype)


@pytest.fixture
def monkeypatch(monkeypatch):
    """The package's compiled loops serve every model, so none may cross the edge of a patch."""
    caches = native._slots, native._signature_slot
    for cache in caches:
        cache.cache_clear()
    yield monkeypatch
    for cache in caches:
        cache.cache_clear()
