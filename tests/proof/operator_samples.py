"""Hold the compiler to torch on torch's own samples of each operator.

    python -m tests.proof.operator_samples SAMPLES_OF_EACH [OPERATOR ...]

It is a program of its own because importing the samples changes torch's global settings.
"""

import sys
import warnings
from collections import Counter

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from pyro_samplers.compiler import CompilerFault, NotCompilable, compile_function
from tests.compiler.agreement import assert_same, with_gradients

DTYPES = torch.float64, torch.int64, torch.bool


class Witness(TorchDispatchMode):
    """Notes how far torch's own result can be relied on, and raises if it is not determined."""

    tolerance = 1e-7

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if torch.Tag.nondeterministic_seeded in operator.tags:
            raise RuntimeError("It draws.")
        if operator is torch.ops.aten.topk.default and len(args[0].unique()) < args[0].numel():
            raise RuntimeError("Torch orders equal values in no stated way.")
        result = operator(*args, **kwargs or {})
        if getattr(result, "dtype", None) == torch.float32:
            self.tolerance = 1e-5
        return result


def as_function(operator, sample, all_vary):
    """A function of the sample's tensors, or of those of its first one's type, and those."""
    leaves, tree = tree_flatten((sample.input, sample.args, sample.kwargs))
    tensors = {place: x for place, x in enumerate(leaves) if isinstance(x, torch.Tensor)}
    dtypes = [x.dtype for x in tensors.values()]
    tensors = {place: x for place, x in tensors.items() if all_vary or x.dtype == dtypes[0]}

    def function(*given):
        copies = dict(zip(tensors, [x.clone() for x in given], strict=True))
        first, args, kwargs = tree_unflatten([copies.get(*x) for x in enumerate(leaves)], tree)
        outputs = tree_leaves(operator(first, *args, **kwargs))
        return tuple(torch.as_tensor(x) for x in outputs if x is not None)

    return function, list(tensors.values())


def elsewhere(x):
    """Other values that are just as valid, be they probabilities, a covariance or indices."""
    if x.is_floating_point():
        return x * 0.9
    return ~x if x.dtype == torch.bool else x.flatten().roll(1).view(x.shape)


def verdict(function, args):
    others = tuple(map(elsewhere, args))
    try:
        with Witness() as witness:
            expected = function(*args)
        function(*others)
    except Exception:
        return "skipped"
    try:
        native = compile_function(function, others)
    except CompilerFault:
        raise
    except NotCompilable:
        return "refused"
    assert_same(native(*args), expected, witness.tolerance)
    return "agreed"


def check(operator, sample, all_vary):
    function, args = as_function(operator, sample, all_vary)
    if not args or any(x.layout != torch.strided for x in args):
        return "skipped"
    args = [x.detach().contiguous() for x in args]
    if operator.supports_autograd and any(x.is_floating_point() for x in args):
        if (found := verdict(with_gradients(function), args)) == "agreed":
            return found
        return "agreed in value" if verdict(function, args) == "agreed" else found
    return verdict(function, args)


def samples_of(operator, count):
    """Spread evenly. Integers and truths, which have no gradient, get a quarter as many."""
    for dtype in DTYPES:
        if dtype in operator.supported_dtypes("cpu"):
            torch.manual_seed(0)
            samples = list(enumerate(operator.sample_inputs("cpu", dtype)))
            wanted = count if dtype.is_floating_point else -(-count // 4)
            for number, sample in samples[:: -(-len(samples) // wanted) or 1]:
                yield f"{operator.full_name}, {dtype}, sample {number}", number, sample


def main(count, *names):
    warnings.simplefilter("ignore")
    torch.set_default_dtype(torch.float64)
    counts = Counter()
    for operator in op_db:
        if "empty" in operator.name or (names and operator.name not in names):
            continue
        for label, number, sample in samples_of(operator, int(count)):
            try:
                counts[check(operator, sample, all_vary=number % 2)] += 1
            except Exception as error:
                counts["failed"] += 1
                print(label, sample.summary(), repr(error), sep="\n  ", flush=True)
    print(", ".join(f"{number} {kind}" for kind, number in counts.most_common()))
    return counts["failed"] > 0 or not counts["agreed"]


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
