"""Loops over indexed data, whose rows are grouped, merged or replaced by sigma points."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from pyro_samplers.compiler import compile_function, repeat
from pyro_samplers.compiler.codegen import emit
from pyro_samplers.compiler.ir.grouping import GroupedLoop, grouped

from .agreement import assert_agrees, assert_same, normals, with_gradients

ROWS, GROUPS = 1003, 21


def integers(high, seed):
    return torch.tensor(np.random.default_rng(seed).integers(high, size=ROWS))


# Groups of 500 rows down to none.
G = torch.tensor(np.random.default_rng(0).geometric(0.4, ROWS)).clamp(max=GROUPS - 1)
H, FLAG, COUNT = integers(GROUPS, 1), integers(2, 2).double(), integers(4, 3).double()
X, Y = normals(ROWS, seed=1), normals(ROWS, seed=2)


def normal(mean, log_scale, y=Y):
    return (-0.5 * ((y - mean) / log_scale.exp()) ** 2 - log_scale).sum()


#: Each function, with the most rows that its loop may have, padding included.
GROUPED = {
    "crossed": (lambda a, b: F.logsigmoid(a[G] + b[H] * X).sum(), 1200),
    "sorted": (lambda a, b: (a[G.sort()[0]] * X + b[0]).exp().sum(), 1200),
    "cubic": (lambda a, b: ((Y - a[G]) ** 2 * (Y - b[G])).sum(), 1200),
    "weighted": (lambda a, b: (X * (Y - a[G] - b[0]) ** 2).sum(), 1200),
    "square inside": (lambda a, b: ((Y - a[G] * b[G]) ** 2).log1p().sum(), 1200),
    "by group": (lambda a, b: b.index_add(0, G, (a[G] * X).tanh()), 1200),
    "varying index": (lambda a, b: (a[(b > 0).long()[G]] * X).sin().sum(), 1200),
    "categories": (lambda a, b: a.log_softmax(0)[G].sum() + b[G].sum(), 50),
    "equal rows": (lambda a, b: F.logsigmoid(a[G] + b[0] * FLAG).sum(), 50),
    "no index": (lambda a, b: (COUNT * a[0] - (a[0] + b[0] * FLAG).exp()).sum(), 50),
}
LEAST_SQUARES = {
    "slopes": (lambda a, b: normal(a[G] + b[G] * X, b[0]), 80),
    "collinear": (lambda a, b: normal(a[G] + b[G] * X + a[0] * (2 * X) + b[1] * G, b[0]), 150),
    "scales": (lambda a, b: normal(a[H] + b[0] * FLAG, b[H]), 100),
    "masked": (lambda a, b: torch.where(FLAG > 0, (Y - a[G] * b[G]) ** 2, 0.0).sum(), 100),
}


@pytest.fixture
def loops(monkeypatch):
    """The grouped loops that the test compiles."""
    found = []

    def watched(nest):
        loops = grouped(nest)
        found.extend(loop for loop in loops if isinstance(loop, GroupedLoop))
        return loops

    monkeypatch.setattr(emit, "grouped", watched)
    return found


@pytest.mark.parametrize("name", GROUPED | LEAST_SQUARES)
def test_values_and_gradients(name, loops):
    function, most = (GROUPED | LEAST_SQUARES)[name]
    function, args = with_gradients(function), (normals(GROUPS), normals(GROUPS, seed=1))
    native = compile_function(function, (args[1], args[0]))
    assert loops and all(loop.bounds[-1] <= most for loop in loops)
    assert_same(native(*args), function(*args))
    for odd in math.nan, math.inf, -math.inf:
        for group in 1, 12, GROUPS - 1:  # of many rows, of few, and of none
            a = args[0].index_fill(0, torch.tensor(group), odd)
            for actual, expected in zip(native(a, args[1]), function(a, args[1]), strict=True):
                if name in LEAST_SQUARES:  # sigma points may swap NaN and infinity
                    actual, expected = (x.nan_to_num(1e9, 1e9, 1e9) for x in (actual, expected))
                assert_same(actual, expected)


@pytest.mark.parametrize("x", [X, FLAG])
def test_padding_turns_no_infinity_into_nan(x):
    def function(a):
        terms = a[G] + (a[G] * 0.1).clamp(-1, 1) * x
        return terms.sum(), terms.max(), terms.min(), torch.zeros(GROUPS).index_add(0, G, terms)

    a = normals(GROUPS)
    native = compile_function(function, (a,))
    for odd in 0.0, math.inf, -math.inf, math.nan:
        a[1] = odd
        assert_same(native(a), function(a))


@pytest.mark.parametrize("odd", [math.nan, math.inf, 1e200, -0.0])
def test_odd_data(odd):
    y = Y.index_fill(0, torch.tensor([5, 700]), odd)
    assert_agrees(lambda a: ((y - a[G]) ** 2).sum(), (GROUPS,))


def test_a_close_fit_does_not_cancel(loops):
    a, x = normals(GROUPS), X + 1e4
    y = a[G] * x + 1e-3 * Y

    def squares(a):
        return ((y - a[G] * x) ** 2).sum()

    assert float(compile_function(squares, (-a,))(a)) == pytest.approx(float(squares(a)), rel=1e-7)
    assert loops[0].bounds[-1] < 100


def test_sums_of_whole_numbers_stay_exact():
    count = COUNT.long()

    def function(z, a):
        real = ((Y - a[G] - a[0] * COUNT) ** 2).sum()
        return ((count - z[G]) ** 2).sum(), (count * z[G]).sum(), z[G].sum(), real

    args = integers(9, 5)[:GROUPS], normals(GROUPS)
    assert_same(compile_function(function, (args[0] + 1, args[1]))(*args), function(*args))


def test_a_part_of_a_loop_merges_alone(loops):
    def function(r, x):
        return ((r.exp() + COUNT).lgamma() + x.sin() * x).sum()

    assert_agrees(function, (), (ROWS,))
    assert [loop.bounds[-1] < 20 for loop in loops] == [True]


def test_a_full_table_in_a_loop():
    item, person = torch.arange(30).repeat_interleave(19), torch.arange(19).repeat(30)

    def step(a):
        return a.index_add(0, person, 0.01 * (a[item] - a[person]).tanh())

    assert_agrees(lambda a: repeat(3, step, a), (30,), gradients=False)


@pytest.mark.parametrize("shape, dim", [((70, 3), 1), ((3, 70), 0), ((19, 4, 20), 1), ((70, 1), 1)])
@pytest.mark.parametrize("varies", [False, True])
def test_picking_one_of_a_short_row(shape, dim, varies):
    def function(x, y):
        index = (y if varies else normals(*shape)).argmax(dim, keepdim=True)
        new = y.narrow(dim, 0, 1)
        return x.gather(dim, index), x.scatter(dim, index, new), x.scatter_add(dim, index, new)

    function, x, y = with_gradients(function), normals(*shape), normals(*shape, seed=1)
    native = compile_function(function, (y, x))
    x.view(-1)[:12] = torch.tensor([math.nan, math.inf, -math.inf]).repeat(4)
    assert_same(native(x, y), function(x, y))


def test_writing_columns_that_interleave():
    def function(x):
        table = torch.zeros(70, 6)
        table[:, 0], table[:, 1:3], table[::2, 4] = x, x[:, None] ** 2, x[:35]
        table[:, 1] += table[:, 0]
        table[1:, 2] = table[:-1, 3] + table[:-1, 1]
        return table, table[:, 4], table[3], table.view(-1)[::4]

    assert_agrees(function, (70,))


@pytest.mark.parametrize(
    "index",
    [
        torch.arange(3, 24),
        torch.arange(600) + 5,
        torch.arange(600)[:, None] + torch.arange(3),
        (H[:50, None] * 19 + torch.arange(19)),
        (H[:50, None] * 19 + torch.arange(19)).T,
        (H[:50, None] * 19 + torch.arange(19)).index_fill(1, torch.tensor(18), 0),
        torch.arange(586, 605).expand(20, 19),
        G.sort()[0],
        G.sort()[0].index_fill(0, torch.tensor(11), 9),
    ],
)
def test_indices_that_count_up_or_stay(index):
    def function(a, x):
        added = a.index_put((index,), x, accumulate=True)
        return a[index] * x, added, (a[index] * x).tanh().sum()

    function, a, x = with_gradients(function), normals(605), normals(*index.shape, seed=1)
    native = compile_function(function, (-a, -x))
    for odd in 0.5, math.inf, math.nan:
        a[23] = x.view(-1)[-1] = x.view(-1)[9] = odd
        assert_same(native(a, x), function(a, x))


def test_assigning_whole_rows():
    rows = torch.randperm(30)[:20]
    assert_agrees(lambda a, x: a.index_put((rows,), x), (30, 19), (20, 19))
