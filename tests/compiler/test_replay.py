"""What may be traced and replayed. CUDA's part is in tests/device."""

import pytest
import torch

from pyro_samplers.compiler import Replayed, call_stacked, repeat, replay


@pytest.fixture(autouse=True)
def without_cuda(monkeypatch):
    monkeypatch.setattr(replay, "_program", lambda module, example: module)
    monkeypatch.setattr(replay, "_CALLS_BEFORE_TRACING", 1)


def logistic_terms(data):
    def function(x):
        terms = torch.nn.functional.logsigmoid(data @ x + torch.tensor(0.5)) * int(data.max())
        return terms.sum(), x.exp()

    return function


def assert_replayed(replayed, is_traceable=True):
    """Alone, in batches of two sizes that share a program, and in a batch of batches."""

    def batched(function, x):
        if x.dim() == 1:
            return function(x)
        return call_stacked(lambda _, row: batched(function, row), (), x)

    for shape in (), (13,), (5,), (2, 3):
        for _ in range(replay._CALLS_BEFORE_TRACING + 2):
            x, later = torch.randn(2, *shape, 3)
            found, _ = batched(replayed, x), batched(replayed, later)
            torch.testing.assert_close(found, batched(replayed.function, x))
    assert set(replayed.programs) == ({1, 16} if is_traceable else set())


def test_a_trace_serves_other_vectors_and_smaller_batches():
    assert_replayed(Replayed(logistic_terms(torch.randn(50, 3))))


def test_a_loop_of_varying_length_is_not_traced():
    def doubled(x):
        return (repeat(30, lambda x: 2 * x, x, until=lambda x: x.norm() > 100),)

    assert_replayed(Replayed(doubled), is_traceable=False)


@pytest.mark.parametrize(
    "function", [lambda x: (x if x > 0 else -x,), lambda x: (x * x.tolist()[0],)]
)
def test_a_function_that_reads_its_argument_is_not_traced(function):
    replayed = Replayed(function)
    for x in torch.tensor([[1.0], [2.0], [-3.0], [4.0]]):
        assert replayed(x) == function(x)
    assert not replayed.programs


def test_noise_is_not_traced():
    replayed = Replayed(lambda x: (x + torch.rand(1),))
    assert len({replayed(torch.zeros(1))[0].item() for _ in range(4)}) == 4
    assert not replayed.programs
