"""What cannot be compiled says so, and old code is never reused for a new function."""

import contextlib
import copy
import itertools
import math
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from pyro_samplers.compiler import NotCompilable, compile_function
from pyro_samplers.compiler.ir import translate
from pyro_samplers.compiler.trace import recorder

from .agreement import assert_agrees, assert_same, normals

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def swallowing(x):
    with contextlib.suppress(Exception):
        x = x * x[0].item()
    return x


REFUSED = {
    "item": lambda x: x * x[0].item(),
    "numpy": lambda x: torch.from_numpy(x.detach().numpy() * 2),
    "asarray": lambda x: torch.tensor(np.asarray(x)),
    "dlpack": lambda x: torch.tensor(np.from_dlpack(x)),
    "tolist": lambda x: torch.tensor(x.tolist()),
    "bool": lambda x: x if x[0] > 0 else -x,
    "float": lambda x: x * math.exp(x[0]),
    "range": lambda x: x * len(range(x[0].long())),
    "equal": lambda x: x * torch.equal(x, -x),
    "list": lambda x: torch.tensor([x[0], x[1]]),
    "list as index": lambda x: x[None][:, [x.argmax(), 0]],
    "deepcopy": copy.deepcopy,
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "swallowed": swallowing,
    "varying mask": lambda x: x[x > 0],
    "varying mask, empty here": lambda x: x[x > 9].sum() + x.masked_select(x > 9).sum(),
    "nonzero": lambda x: x.nonzero(),
    "varying split": lambda x: x.tensor_split(x.argmax()[None])[0].sum(),
    "out": lambda x: torch.exp(x, out=torch.zeros(6)),
    "half": lambda x: x.half().double(),
    "complex": lambda x: torch.view_as_complex(x.view(3, 2)).abs(),
    "bits": lambda x: x.view(torch.int64) + 1,
    "bitwise": lambda x: x.long() & 6,
    "huge factor": lambda x: x.long() * 6364136223846793005 % 7,
    "huge data": lambda x: x.long() + torch.tensor([2**60 + 1]) > 2**60,
    "generator": lambda x: x + torch.randn(6, generator=torch.Generator()),
    "no rule": lambda x: torch.linalg.eigvals(x[:4].view(2, 2)).real,
}
INDEX = torch.tensor([0, 2, 2])
UNUSUAL = {
    "any of no dimensions": lambda x: ((x > 0).any(dim=()), (x > 0).all(dim=())),
    "sum of no dimensions": lambda x: (x.sum(()), x.amax(())),
    "scalar extremes": lambda x: (*x[0].max(0), x[0].argmin(0), x[0].cumsum(0)),
    "scatter multiply": lambda x: x.scatter(0, INDEX, 2.0, reduce="multiply"),
    "scatter_reduce": lambda x: x.scatter_reduce(0, INDEX, x[:3], "amax"),
    "index_fill": lambda x: x.index_fill(0, INDEX, 1.5),
    "index by truth": lambda x: x[torch.tensor(True)] * 2,
    "scalar index_select": lambda x: x.index_select(0, INDEX[1]),
    "as_strided": lambda x: (x * 2).as_strided((3, 3), (1, 1), 1) + 1,
    "unfold": lambda x: x.unfold(0, 3, 2).sum(-1),
    "transposed in place": lambda x: x.view(2, 3).clone().t_() + 1,
    "resized": lambda x: x.clone().resize_(4) + 1,
    "data replaced": lambda x: torch.zeros(6).set_(x * 2) + 1,
    "var with a fraction": lambda x: (x.var(correction=0.5), *torch.var_mean(x)),
    "round to tens": lambda x: (x * 100).round(decimals=-1),
    "reflection": lambda x: F.pad(x[None], (2, 1), mode="reflect"),
    "integer padding": lambda x: F.pad(x.long(), (1, 1), value=2.5) * 2,
    "higher polygamma": lambda x: x.exp().polygamma(2),
    "matrix norm": lambda x: torch.linalg.norm(x.view(2, 3)),
    "bytes": lambda x: (x > 0) & torch.full((6,), 2, dtype=torch.uint8),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refused(name):
    with pytest.raises(NotCompilable):
        compile_function(REFUSED[name], (normals(6),))


@pytest.mark.parametrize("name", UNUSUAL)
def test_unusual_forms_are_right_or_refused(name):
    with contextlib.suppress(NotCompilable):
        assert_agrees(UNUSUAL[name], (6,), gradients=False)


@pytest.mark.parametrize("name", ["item", "asarray", "pickle", "no rule"])
def test_a_refusal_names_the_line(name):
    code = REFUSED[name].__code__
    with pytest.raises(NotCompilable, match=rf"test_refusals.py, line {code.co_firstlineno}\)"):
        compile_function(REFUSED[name], (normals(6),))


def test_python_may_look_at_data():
    data = normals(6)
    assert_agrees(lambda x: x * data[0].item() if data.sum() > 0 else x * data.tolist()[1], (6,))


def test_hidden_state_is_refused():
    calls = itertools.count()
    with pytest.raises(NotCompilable, match="from call to call"):
        compile_function(lambda x: x + next(calls), (normals(3),), (normals(3),))


@pytest.mark.parametrize("module, limit", [(recorder, "MAX_OPERATIONS"), (translate, "MAX_NODES")])
def test_size_limits(monkeypatch, module, limit):
    monkeypatch.setattr(module, limit, 50)
    with pytest.raises(NotCompilable, match="more than 50"):
        compile_function(lambda x: sum(term.sin() for term in x), (normals(90),))


def test_very_large_data_are_not_copied(monkeypatch):
    monkeypatch.setattr(recorder, "MAX_TENSOR_BYTES", 800)
    with pytest.raises(NotCompilable, match="data tensor"):
        compile_function(lambda x: x * normals(101), (normals(),))


@pytest.mark.parametrize("rows", [3, 5000])
def test_code_is_reused_only_for_the_same_model_and_data(rows):
    data, settings, x = normals(rows), {"scale": 2.0, "link": torch.tanh}, normals()

    def function(x):
        return settings["link"](data * x * settings["scale"])

    first, before = compile_function(function, (x,)), function(x)
    assert compile_function(function, (-x,)) is first
    for change in (
        lambda: data[-1:].add_(1e-6),
        lambda: data.numpy().__setitem__(1, 7.0),  # behind torch's back
        lambda: settings.update(scale=3.0),
        lambda: settings.update(link=torch.sin),
    ):
        change()
        assert_same(compile_function(function, (x,))(x), function(x), tolerance=1e-13)
    assert_same(first(x), before)


def test_numbers_that_compare_equal_are_told_apart():
    for zero in (0.0, -0.0):
        assert_agrees(lambda x, zero=zero: 1 / (x * zero), (3,), gradients=False)


def test_other_shapes_are_an_error():
    with pytest.raises(ValueError, match="shapes"):
        compile_function(torch.exp, (normals(3),))(normals(4))


def test_a_recording_with_nan_equals_itself():
    def function(x):
        return x.masked_fill(x > 0, math.nan)

    x = normals(6)
    assert_same(compile_function(function, (-x,), (2 * x,))(x), function(x))


def test_catching_a_failed_factorisation():
    def with_jitter(x):
        torch.linalg.cholesky(x)
        try:
            return torch.linalg.cholesky(x - 1)
        except RuntimeError:
            return torch.linalg.cholesky(x + torch.eye(2))

    with pytest.raises(NotCompilable, match="catches the error of a factorisation.*test_refusals"):
        compile_function(with_jitter, (5 * torch.eye(2),))
