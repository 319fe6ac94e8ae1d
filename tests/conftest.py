import os
import signal

import pyro
import pytest
import torch

from pyro_samplers.compiler import native
from pyro_samplers.compiler.runtime import cache

pytest.register_assert_rewrite("tests.checks")
torch.set_num_threads(1)  # the tensors are tiny, and a thread pool does not survive a fork
signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background ignores Ctrl-C


@pytest.fixture(scope="session", autouse=True)
def temporary_code_cache(tmp_path_factory):
    """The user's own cache is left alone, unless the variable names one."""
    with pytest.MonkeyPatch.context() as patch:
        if not os.environ.get(cache.FOLDER_VARIABLE):
            patch.setenv(cache.FOLDER_VARIABLE, str(tmp_path_factory.mktemp("code")))
        yield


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
    for slots in caches:
        slots.cache_clear()
    yield monkeypatch
    for slots in caches:
        slots.cache_clear()
