"""A second device for a machine that has none. It computes on the CPU, under a GPU's rules.

Its tensors mix with the CPU's only if those are scalars, NumPy cannot see them, and they draw from
a generator of their own. It cannot be removed from a process, so it is installed only on request.
"""

from collections import Counter
from contextlib import contextmanager, nullcontext

import torch
from torch.utils import backend_registration

NAME = "standin"
IS_POSSIBLE = hasattr(backend_registration, "_setup_privateuseone_for_python_backend")
aten = torch.ops.aten
#: The operators for which a GPU would have made the host wait.
waits = Counter()

_READS = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten.allclose}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_TAKE_SCALARS = {aten.fill_, aten.masked_fill, aten.masked_fill_, aten.where}
_META = torch._C.DispatchKey.Meta
_FACTORIES = (
    "empty.memory_format empty_strided arange arange.start arange.start_step eye eye.m linspace "
    "logspace randperm tril_indices triu_indices"
)
_generator = torch.Generator()
_library = None


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset()}
        self = torch.Tensor._make_wrapper_subclass(
            cls, held.shape, dtype=held.dtype, device=f"{NAME}:0", **layout
        )
        self.held = held
        return self

    def __repr__(self):
        return f"OnDevice({self.held!r})"

    def __format__(self, spec):
        return format(self.cpu(), spec)

    def __reduce_ex__(self, protocol):
        return _moved, (self.held, self.requires_grad)

    def __deepcopy__(self, memo):
        copy = _moved(self.held.clone(), self.requires_grad)
        vars(copy).update(vars(self) | vars(copy))
        return copy

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _run(operator, *args, **kwargs or {})


def _moved(tensor, requires_grad):
    return OnDevice(tensor).requires_grad_(requires_grad)


def _run(operator, *args, **kwargs):
    tensors = []
    inner = _mapped(lambda x: tensors.append(x) or getattr(x, "held", x), args)
    leaves = "device" in kwargs and torch.device(kwargs["device"] or NAME).type == "cpu"
    _check(operator, args, kwargs, tensors, leaves)
    options = {name: getattr(value, "held", value) for name, value in kwargs.items()}
    options |= {"device": "cpu"} if "device" in kwargs else {}
    with _own_generator() if torch.Tag.nondeterministic_seeded in operator.tags else nullcontext():
        found = operator(*inner, **options)
    if torch.Tag.inplace_view in operator.tags:  # the wrapper's own shape must follow
        with torch._C._DisableTorchDispatch(), torch._C._IncludeDispatchKeyGuard(_META):
            operator(*args, **kwargs)
    if operator._schema.is_mutable and inner and found is inner[0]:
        return args[0]
    return found if leaves else _mapped(OnDevice, found)


def _mapped(function, nest):
    if isinstance(nest, list | tuple):
        return type(nest)([_mapped(function, item) for item in nest])
    return function(nest) if isinstance(nest, torch.Tensor) else nest


def _check(operator, args, kwargs, tensors, leaves):
    packet, on_host = operator.overloadpacket, [x for x in tensors if x.is_cpu]
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"Expected a '{NAME}' device type for generator but found 'cpu'")
    if leaves or packet in _READS or (packet is aten.copy_ and args[0].is_cpu):
        waits[packet.__name__] += 1
    elif packet is aten.copy_:
        waits["upload"] += bool(on_host) and not any(args[2:])
    elif packet in _INDEXING and not args[0].is_cpu:
        waits["mask"] += any(x.dtype == torch.bool for x in args[1] if x is not None)
    elif on_host:
        takes_scalars = torch.Tag.pointwise in operator.tags or packet in _TAKE_SCALARS
        writes_host = operator._schema.is_mutable and args[0].is_cpu
        if writes_host or not takes_scalars or any(x.dim() for x in on_host):
            raise RuntimeError(f"{operator} expected all tensors to be on the same device")
        waits["upload"] += packet is aten.where


@contextmanager
def _own_generator():
    outer = torch.get_rng_state()
    torch.set_rng_state(_generator.get_state())
    try:
        yield
    finally:
        _generator.set_state(torch.get_rng_state())
        torch.set_rng_state(outer)


class _Module(getattr(backend_registration, "_DummyBackendModule", object)):
    """What ``torch.cuda`` is to a GPU."""

    def manual_seed_all(self, seed):
        _generator.manual_seed(seed)

    manual_seed = manual_seed_all

    def device(self, device):
        return nullcontext()

    def get_rng_state(self, device=None):
        return _generator.get_state()

    def set_rng_state(self, state, device=None):
        _generator.set_state(state)


def _downloading(method):
    def wrapper(tensor, **options):
        is_allowed = method.__name__ == "tolist" or options.get("force")
        return method(tensor.cpu() if is_allowed else tensor, **options)

    return wrapper


def install():
    global _library
    backend_registration._setup_privateuseone_for_python_backend(NAME, _Module())
    for name in "numpy", "tolist":  # torch's own refuse a subclass
        setattr(torch.Tensor, name, _downloading(getattr(torch.Tensor, name)))
    _library = torch.library.Library("aten", "IMPL")
    for name in _FACTORIES.split():
        packet, _, overload = name.partition(".")
        operator = getattr(getattr(aten, packet), overload or "default")
        _library.impl(name, lambda *a, _op=operator, **k: _run(_op, *a, **k), "PrivateUse1")
    _library.impl(
        "_copy_from",
        lambda source, to, *rest: _run(aten.copy_.default, to, source, *rest),
        "PrivateUse1",
    )
