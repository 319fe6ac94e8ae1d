"""Comparisons, roundings and indices come out as in torch, in the dtype that it uses."""

import pytest
import torch

from pyro_samplers.compiler import compile_function, continuous, precisely, repeat

each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])


def tenths(like, count=100):
    return torch.arange(count, dtype=like.dtype) / 10


def in_place(z):
    buffer = torch.zeros(2, *z.shape, dtype=z.dtype)
    buffer[1] = z
    buffer.div_(10)
    buffer[1] += 0.1
    return buffer >= 0.8


DECISIONS = {
    "table": lambda z: tenths(z)[z.long()] >= 0.7,
    "grid": lambda z: (tenths(z) < z[..., None] / 10).sum(-1),
    "quotient": lambda z: z / 10 <= 0.3,
    "product": lambda z: torch.floor(7 * z / 10),
    "fused": lambda z: z * 0.1 - 0.3 * z / 3 == 0,
    "chain": lambda z: ((z * 0.1) * 3 + 0.2).mul(10).ceil(),
    "integers": lambda z: (z.long() / 10 * 7).trunc(),
    "log2": lambda z: torch.floor(torch.log2(z)),
    "log10": lambda z: torch.floor(torch.log10(z * 100)),
    "log": lambda z: (torch.log(2 ** (z % 7)) / torch.log(z * 0 + 2)).floor(),
    "exp2": lambda z: torch.exp2(z % 20).long(),
    "powers": lambda z: ((z / 10) ** 2 * 100).floor() + ((z / 10) ** 3 * 1000).floor(),
    "root": lambda z: (z * z).sqrt() / 10 >= z * 0.1,
    "reciprocal": lambda z: (1 / z * z) == 1,
    "remainder": lambda z: (z / 10) % 0.3 < 0.05,
    "floor_divide": lambda z: (z / 10) // 0.1,
    "trunc_divide": lambda z: torch.div(z / 10, 0.1, rounding_mode="trunc"),
    "decimals": lambda z: torch.round(z / 200, decimals=2) == (z / 2).round() / 100,
    "sign": lambda z: torch.sign(z * 0.1 - 0.7),
    "bucketize": lambda z: torch.bucketize(z * 0.1, tenths(z)),
    "argmin": lambda z: (tenths(z) + 0.05 - z[..., None] / 10).abs().argmin(-1),
    "short sum": lambda z: torch.stack([z * 0.1, z * 0.2, z * 0.3], -1).sum(-1) > z * 0.6,
    "running sum": lambda z: (z[..., None] / 10 + 0 * tenths(z, 19)).cumsum(-1)[..., -1] > z * 1.9,
    "running product": lambda z: (
        (z[..., None] / 10 + tenths(z, 9)).cumprod(-1).mul(1e9).floor() % 2
    ),
    "mean": lambda z: torch.stack([z * 0.1] * 3, -1).mean(-1) == z * 0.1,
    "clamp": lambda z: z.clamp(max=0.7) * 3 >= 2.1,
    "mixed dtypes": lambda z: (z.float() / 10).double() >= z.double() / 10,
    "narrowed": lambda z: (z.double() / 10).float() == z.float() / 10,
    "in place": in_place,
    "loop": lambda z: repeat(7, lambda c: c + 0.1, z / 10) >= (z + 7) / 10,
}


@each_dtype
@pytest.mark.parametrize("name", DECISIONS)
def test_a_decision_agrees_with_torch_at_ties(name, dtype):
    torch.set_default_dtype(dtype)
    function, values = DECISIONS[name], torch.arange(1, 100, dtype=dtype)
    assert compile_function(function, (values.flip(0),))(values).equal(function(values))
    one_by_one = compile_function(function, (values[0],))
    assert [one_by_one(z).tolist() for z in values] == [function(z).tolist() for z in values]


@pytest.mark.parametrize("name", DECISIONS)
def test_the_float64_run_makes_the_same_decisions(name):
    torch.set_default_dtype(torch.float32)
    values = torch.arange(1, 100, dtype=torch.float64)
    own, precise = precisely(lambda z: DECISIONS[name](z.float()).double(), values)
    assert precise.equal(own)


def test_a_zero_in_the_data_lets_a_continuous_value_tie():
    dose, times = torch.full((20,), 0.7, dtype=torch.float32), torch.arange(20.0).float()

    def function(slope):
        return (dose + continuous(slope) * times) * 3 >= 2.1

    slope = torch.tensor(-1.0, dtype=torch.float32)
    assert compile_function(function, (-slope,))(slope).equal(function(slope))


SUMS = {
    "sum": lambda z, w: (z * w[0]).sum(),
    "rows": lambda z, w: (z * w).mean(1),
    "columns": lambda z, w: (z * w).sum(0, keepdim=True),
    "all": lambda z, w: (z * w[:3]).sum(),
    "dot": lambda z, w: z @ w[0],
    "matrix": lambda z, w: w @ z,
    "transposed": lambda z, w: torch.nn.functional.linear(z, w),
    "layer": lambda z, w: torch.nn.functional.linear(z[None], w, w[:, 0]),
    "index_add": lambda z, w: w.new_zeros(4).index_add(0, z.long(), w[0]),
    "scatter_add": lambda z, w: w.new_zeros(9).scatter_add_(0, z.long(), w[0]),
    "index_put": lambda z, w: w.new_zeros(4).index_put((z.long() - 2,), w[0], accumulate=True),
    "matrices": lambda z, w: (z * w) @ w[:5].T,
    "einsum": lambda z, w: torch.einsum("ij,j->i", w, z),
}


@each_dtype
@pytest.mark.parametrize("count", [3, 37])
@pytest.mark.parametrize("name", SUMS)
def test_a_sum_of_weights_has_torchs_last_bit(name, count, dtype):
    weights = torch.rand(11, count, dtype=dtype)
    counts = [torch.randint(4, (count,), dtype=dtype) for _ in range(20)]
    totals = [SUMS[name](z, weights) for z in counts]
    is_equal = compile_function(lambda z, y: SUMS[name](z, weights) == y, (counts[0], totals[0]))
    assert all(is_equal(z, y).all() for z, y in zip(counts, totals, strict=True))


CANCELLATIONS = {
    "largest": lambda x: x - x.max() >= 0,
    "share": lambda x: (y := x.exp()) / y.amax() >= 1,
    "bins": lambda x: ((x - x.amin()) / (x.amax() - x.amin()) * 4).floor(),
    "negated": lambda x: -x.amax() + x >= 0,
    "sign": lambda x: (x / x.abs()).long(),
    "zero": lambda x: (0.0 * x + 0.7) * 3 >= 2.1,
}


@each_dtype
@pytest.mark.parametrize("name", CANCELLATIONS)
def test_a_continuous_value_ties_where_it_cancels(name, dtype):
    weights, points = torch.rand(12, dtype=dtype), torch.randn(60, 2)

    def function(position):
        a, b = continuous(position).to(dtype)
        return CANCELLATIONS[name]((weights + a) * b / 3).double()

    native = compile_function(function, (points[0],))
    for point in points:
        assert native(point).equal(function(point))
        assert precisely(function, point)[1].equal(function(point))


def test_a_difference_within_one_continuous_vector_keeps_float64():
    def function(x):
        times = continuous(x.float())
        return (times[1] - times[0] < 0).double()

    x = 2.0**30 + torch.tensor([0.5, 0.0], dtype=torch.float64)
    assert compile_function(function, (x,))(x) == precisely(function, x)[1] == 1


def test_what_feeds_a_decision_keeps_float64_for_its_other_uses():
    def function(x):
        shifted = x.float() + 1e9
        return torch.where(shifted > 0, shifted - 1e9, 0.0).double()

    x = torch.tensor(0.25)
    assert function(x) == 0
    assert compile_function(function, (x,))(x) == precisely(function, x)[1] == 0.25


def test_a_decision_sees_the_same_floor_of_a_continuous_value_as_all_else():
    """Pyro's example of an epidemic starts its continuous counts at whole numbers."""

    def below_nine(x):
        whole = continuous(x.float()).floor()
        return whole, whole - 9 < 0

    x = torch.tensor([9 - 1e-9, 9 + 1e-9], dtype=torch.float64)
    whole, is_below = compile_function(below_nine, (x / 2,))(x)
    assert whole.tolist() == [8, 9]
    assert is_below.tolist() == [True, False]
