"""However a varying value leaves torch, the recording is refused. Harmless looks are not."""

import array
import collections
import contextlib
import copy
import ctypes
import io
import operator
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.dlpack import from_dlpack, to_dlpack

from pyro_samplers import MetropolisHastings
from pyro_samplers.compiler import NotCompilable, compile_function
from pyro_samplers.compiler.trace import recorder
from tests.checks import assert_moments
from tests.running import draws_of, run

from .agreement import assert_agrees, assert_same, normals

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")

TABLE = torch.tensor([0.5, -1.0, 2.0, 0.25], dtype=torch.float64)


def on_a_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


def within(*managers, function):
    def wrapped(z):
        with contextlib.ExitStack() as stack:
            for manager in managers:
                stack.enter_context(manager())
            return function(z)

    return wrapped


def saved(z):
    torch.save(z, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def through_a_shared_array(z):
    shared = np.zeros(1)
    torch.from_numpy(shared)[0] = z
    return shared[0]


def changed_on_a_thread(z):
    on_a_thread(torch.Tensor.add_, z := z + 0, 1)
    return z


def swallowed_on_a_thread(z):
    with contextlib.suppress(IndexError):
        return on_a_thread(operator.getitem, TABLE, z)
    return 0.0


def after_an_error(z):
    try:
        return torch.linalg.cholesky((z - 2.0).view(1, 1))
    except torch.linalg.LinAlgError:
        return 0.0


class BackwardInNumPy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return grad * torch.tensor(np.cos(ctx.saved_tensors[0].detach().numpy()))


def gradient_in_numpy(z):
    x = z.double().requires_grad_()
    return torch.autograd.grad(BackwardInNumPy.apply(x), x)[0]


NO_MODES = torch._C.DisableTorchFunction, _disable_current_modes
#: Each takes a whole number.
WAYS_OUT = {
    "LongTensor": lambda z: TABLE[torch.LongTensor([z])],
    "BoolTensor": lambda z: torch.BoolTensor([z > 0]),
    "Tensor": lambda z: torch.Tensor([z]),
    "nested FloatTensor": lambda z: torch.FloatTensor([[1.0, z]]),
    "new": lambda z: TABLE.new([z]),
    "new_tensor": lambda z: z.new_tensor([z]),
    "deque": lambda z: torch.tensor(collections.deque([z])),
    "Size": lambda z: torch.Size([z])[0],
    "str": lambda z: "1" in str(z),
    "repr": lambda z: "1" in repr([z]),
    "format": lambda z: {"1": 2.0}.get(f"{z}", 0.0),
    "percent": lambda z: float("%d" % z),  # noqa: UP031
    "to_dlpack": lambda z: from_dlpack(to_dlpack(z)) * 2,
    "to_dlpack, above": lambda z: from_dlpack(to_dlpack(z)) > 2,
    "to_dlpack, below": lambda z: from_dlpack(to_dlpack(z)) < 0,
    "from_dlpack": lambda z: torch.from_dlpack(z) * 2,
    "sparse indices": lambda z: torch.sparse_coo_tensor([[z]], [1.0], (4,)).to_dense(),
    "sparse values": lambda z: torch.sparse_coo_tensor([[0]], z[None], (4,)).to_dense(),
    "list": lambda z: [3.0, 4.0, 5.0][z],
    "range": lambda z: len(range(z)),
    "slice": lambda z: TABLE[:z].sum(),
    "shape": lambda z: torch.ones(z).sum(),
    "shapes": lambda z: torch.ones(z, 2).sum(),
    "dimension": lambda z: TABLE.view(2, 2).sum(z),
    "shift": lambda z: TABLE.roll([z]),
    "fill": lambda z: torch.full((2,), z),
    "arange": lambda z: torch.arange(z).sum(),
    "in": lambda z: z in (1, 2),
    "in a tensor": lambda z: z in TABLE,
    "sorted": lambda z: sorted([z, 2])[0],
    "index beside itself": lambda z: z.expand(4)[[z]],
    "split at itself": lambda z: z.expand(4).tensor_split(z[None])[0].sum(),
    "array": lambda z: array.array("q", [z])[0],
    "pickle": lambda z: pickle.loads(pickle.dumps(z)),
    "save": saved,
    "copy": lambda z: copy.copy(z) + 1,
    "storage": lambda z: z.untyped_storage()[0],
    "typed storage": lambda z: z.storage()[0],
    "pointer": lambda z: ctypes.c_int64.from_address(z.data_ptr()).value,
    "apply": lambda z: z.clone().apply_(abs),
    "map": lambda z: torch.zeros((), dtype=z.dtype).map_(z, operator.add),
    "NumPy array": lambda z: np.array([z])[0],
    "NumPy index": lambda z: TABLE.numpy()[z],
    "ufunc": lambda z: np.exp(z),
    "pandas": lambda z: float(pd.Series([z], dtype=float).sum()),
    "shared array": through_a_shared_array,
    "thread": lambda z: on_a_thread(torch.exp, z),
    "threshold on a thread": lambda z: on_a_thread(torch.gt, z, 2),
    "flag on a thread": lambda z: on_a_thread(bool, z > 2),
    "changed on a thread": changed_on_a_thread,
    "swallowed on a thread": swallowed_on_a_thread,
    "no dispatch": within(torch._C._DisableTorchDispatch, function=torch.exp),
    "no dispatch modes": within(_disable_current_modes, function=torch.exp),
    "no function modes": within(torch._C.DisableTorchFunction, function=torch.Tensor.tolist),
    "no modes at all": within(*NO_MODES, function=torch.exp),
    "backward in NumPy": gradient_in_numpy,
    "after an error": after_an_error,
}


@pytest.mark.parametrize("name", WAYS_OUT)
def test_a_way_out_is_refused(name):
    def function(z):
        return torch.as_tensor(WAYS_OUT[name](z)) + z

    function(torch.tensor(1))
    with pytest.raises(NotCompilable):
        compile_function(function, (torch.tensor(1),))


def test_an_escape_is_not_taken_for_a_function_compiled_before():
    compile_function(lambda x: x.clone() * 2, (normals(3),))
    with pytest.raises(NotCompilable, match="apply_"):
        compile_function(lambda x: x.clone().apply_(abs) * 2, (normals(3),))


def test_a_value_kept_between_calls_is_refused():
    kept = [normals(3)]

    def function(x):
        kept.append(x * 2)
        return x + kept[-2]

    with pytest.raises(NotCompilable, match="from call to call"):
        compile_function(function, (normals(3),))


def test_tensors_that_the_function_keeps_hold_their_values():
    kept, x = [], normals(3)
    compile_function(lambda x: kept.append(x.exp()[1:]) or x.sin() - 7, (x,))
    assert len(kept) == 3
    assert_same(torch.stack(kept), x.exp()[1:].expand(3, 2))


def with_data_replaced(x):
    holder = torch.zeros(6)
    holder.data = x.detach() * 2
    return holder + x


def scripted(x: torch.Tensor) -> torch.Tensor:
    return x.exp() * x.size(0)


HARMLESS = {
    "metadata": lambda x: x * len(x) * x.dim() * x.stride(0) * x.is_floating_point() * x.ndim,
    "like": lambda x: x + torch.ones_like(x) + x.new_ones(6) + x.new_tensor([2.0]) + TABLE.to(x)[0],
    "expanded": lambda x: TABLE[:1].expand_as(x) * torch.broadcast_tensors(x, TABLE[0])[0],
    "itself": lambda x: F.dropout(torch.as_tensor(x).contiguous().double().cpu(), training=False),
    "key": lambda x: {x: 2.0}[x] * x,
    "rows": lambda x: torch.stack([a * b for a, b in x.view(3, 2)]),
    "data replaced": with_data_replaced,
    "buffer": lambda x: torch.zeros(8).index_add_(0, torch.arange(6), x)[1:].mul_(2),
    "vmap": lambda x: torch.vmap(lambda row: row[0] * row.exp())(x.view(3, 2)),
    "func.grad": torch.func.grad(lambda x: x.sin().prod()),
    "inference": lambda x: torch.inference_mode()(lambda: (x * 2).add_(1)[1:])().clone(),
    "TorchScript": lambda x: torch.jit.script(scripted)(x),
    "scalar index": lambda x: x[x.argmax()] * TABLE[(x[0] > 0).long()],
}


@pytest.mark.parametrize("name", HARMLESS)
def test_a_harmless_use_compiles(name):
    assert_agrees(HARMLESS[name], (6,))


def test_large_tensors_share_a_poison_that_still_shows_an_escape():
    rows = torch.linspace(0, 1, 2**20, dtype=torch.float64)

    def harmless(x):
        return ((x * rows).add_(1.0) * (rows - x)).mean()

    x = torch.tensor(2.0, dtype=torch.float64)
    assert compile_function(harmless, (x,))(x + 1) == pytest.approx(harmless(x + 1))
    with pytest.raises(NotCompilable, match="outside torch"):
        compile_function(lambda x: from_dlpack(to_dlpack(x * rows)).sum() * x, (x,))


@pytest.mark.parametrize("name", ["LongTensor", "to_dlpack"])
def test_a_model_that_escapes_is_right_through_torch(name):
    prior, effect = torch.ones(4), WAYS_OUT[name]

    def model():
        z = pyro.sample("z", dist.Categorical(prior))
        pyro.factor("effect", -0.5 * effect(z).sum())

    kernel = MetropolisHastings(model, thinning=1)
    mcmc = run(kernel, draws=400, warmup=0)
    assert kernel.backend == "torch" and "varying value" in kernel.backend_reason
    weights = torch.stack([-0.5 * effect(z).sum() for z in torch.arange(4)]).softmax(0)
    mean = weights @ torch.arange(4.0)
    assert_moments(draws_of(mcmc, "z"), mean, (weights @ (torch.arange(4) - mean) ** 2).sqrt())


def failing(*args):
    raise TypeError


@pytest.mark.parametrize("decomposition", [failing, lambda *args: NotImplemented])
def test_a_decomposition_that_fails_is_a_refusal(monkeypatch, decomposition):
    monkeypatch.setitem(
        recorder.DECOMPOSITIONS.maps[0], torch.ops.aten.median.default, decomposition
    )
    with pytest.raises(NotCompilable, match="median has no native version"):
        compile_function(torch.median, (normals(5),))


def test_uneven_adaptive_pooling_is_a_refusal():
    with pytest.raises(NotCompilable, match="adaptive_max_pool"):
        compile_function(lambda x: F.adaptive_max_pool1d(x, 3), (normals(1, 7),))
