"""Large calls of BLAS and long loops, in panels on spare threads."""

import ctypes
import sys
import threading

import pyro
import pyro.distributions as dist
import pytest
import torch
from threadpoolctl import threadpool_info, threadpool_limits

from pyro_samplers import MCMC, PlainLangevin
from pyro_samplers.chains.runner import one_blas_thread
from pyro_samplers.compiler import compile_function, spare_threads
from pyro_samplers.compiler.runtime import symbols, threads

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="It has no POSIX threads.")


def randn(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def covariance(n):
    root = randn(n, n)
    return root @ root.T / n + torch.eye(n)


def solve(a, b, left):
    return torch.linalg.solve_triangular(a, b, upper=False, left=left)


def factor_and_gradient(x):
    x = x.detach().requires_grad_()
    factor = torch.linalg.cholesky(x)
    return factor.detach(), torch.autograd.grad(factor.sin().sum(), x)[0]


CASES = {
    "wide product": (torch.mm, lambda: (randn(150, 200), randn(200, 701))),
    "tall product": (torch.mm, lambda: (randn(701, 200), randn(200, 150))),
    "wide, transposed": (lambda a, b: a.T @ b.T, lambda: (randn(200, 150), randn(701, 200))),
    "tall, transposed": (lambda a, b: a.T @ b.T, lambda: (randn(200, 701), randn(150, 200))),
    "matrix by vector": (torch.mv, lambda: (randn(2101, 1003), randn(1003))),
    "vector by matrix": (torch.matmul, lambda: (randn(2101), randn(2101, 1003))),
    "left solve": (lambda a, b: solve(a, b, True), lambda: (covariance(200), randn(200, 501))),
    "right solve": (lambda a, b: solve(a, b, False), lambda: (covariance(200), randn(501, 200))),
    "cholesky": (factor_and_gradient, lambda: (covariance(701),)),
}


@pytest.mark.parametrize("case", CASES)
def test_panels_agree_with_torch_and_to_the_bit_on_any_threads(case):
    function, args = CASES[case][0], CASES[case][1]()
    native = compile_function(function, args)
    assert any("panels" in name for name in native._code.machine._externals)
    with threadpool_limits(1):
        alone = native(*args)
        torch.testing.assert_close(alone, function(*args), rtol=1e-9, atol=1e-9)
        for count in 1, 3, 100:
            with spare_threads(count):
                torch.testing.assert_close(native(*args), alone, rtol=0, atol=0)


@pytest.mark.parametrize("row", [0, 95, 96, 400, 599])
def test_a_factor_in_blocks_fails_where_torch_does(row):
    x = covariance(600)
    native = compile_function(lambda x: tuple(torch.linalg.cholesky_ex(x)), (x,))
    x[row, row] = x[599, 599] = -1.0
    with threadpool_limits(1):
        factor, status = native(x)
    assert status == torch.linalg.cholesky_ex(x).info == row + 1 and factor[0, 0].isnan()


ROWS = 600_003  # which leave a part of a vector over


def with_gradient(function):
    def both(x):
        x = x.detach().requires_grad_()
        value = function(x)
        return value.detach(), torch.autograd.grad(value, x)[0]

    return both


def logistic():
    x, y = randn(ROWS // 10 + 3, 30), (randn(ROWS // 10 + 3) > 0).double()

    def density(slopes):
        return dist.Bernoulli(logits=x @ slopes, validate_args=False).log_prob(y).sum()

    return with_gradient(density), randn(30)


def by_group(*counts):
    indices, x = [torch.randint(count, (ROWS,)) for count in counts], randn(ROWS)

    def density(effects):
        return (x * sum(effects[index] for index in indices)).tanh().sum()

    return with_gradient(density), randn(max(counts))


def by_varying_index():
    def histogram(x):
        return x.new_zeros(9).index_add(0, (x.clamp(-4, 4) + 4).long(), x.exp())

    return histogram, randn(ROWS)


def over_table(columns):
    weights = randn(ROWS // columns)

    def totals(x):
        cells = (weights[:, None] * x).tanh()
        return cells.sum(0), cells.sum(1), cells.amax(0), cells.sum()

    return totals, randn(columns)


LOOPS = {
    "logistic": logistic,
    "one index": lambda: by_group(100),
    "two indices": lambda: by_group(100, 37),
    "varying index": by_varying_index,
    "extremes": lambda: (lambda x: (x.tanh().max(), x.exp().min()), randn(ROWS)),
    "product": lambda: (lambda x: (1 + x.tanh() / 1000).prod(), randn(ROWS)),
    "stores": lambda: (lambda x: torch.cat([x.tanh(), x.exp()]), randn(ROWS)),
    "reversed": lambda: (lambda x: x.flip(0).tanh(), randn(ROWS)),
    "kept": lambda: (lambda x: x.tanh() / x.tanh().square().sum(), randn(ROWS)),
    "whole rows": lambda: over_table(64),
    "ragged rows": lambda: over_table(61),
    "running rows": lambda: (lambda x: x.tanh().cumsum(1), randn(ROWS // 64, 64)),
}
# Panels would race in these, or need buffers as large as the loop.
WHOLE_LOOPS = {
    "running": lambda: (lambda x: x.tanh().cumsum(0), randn(ROWS)),
    "ragged stores": lambda: (lambda x: (x[:, None] * x[:61]).tanh(), randn(ROWS // 61)),
    "short": lambda: (torch.tanh, randn(1000)),
}


@pytest.mark.parametrize("case", LOOPS | WHOLE_LOOPS)
def test_long_loops_agree_with_torch_and_to_the_bit_on_any_threads(case):
    function, x = (LOOPS | WHOLE_LOOPS)[case]()
    native = compile_function(function, (x,))
    assert (threads.SHARE[1:] in native._code.machine._externals) == (case in LOOPS)
    alone = native(x)
    torch.testing.assert_close(alone, function(x), rtol=1e-9, atol=1e-9)
    for count in 1, 3, 100:
        with spare_threads(count):
            torch.testing.assert_close(native(x), alone, rtol=0, atol=0)


def test_spare_threads_take_panels_at_the_same_time():
    """The function for a panel returns only once three threads are in it."""
    together, seen = threading.Barrier(3, timeout=30), {}
    pointers, integer = [ctypes.c_void_p] * 4, ctypes.c_int64

    @ctypes.CFUNCTYPE(None, *pointers, integer)
    def function(*arguments):
        together.wait()
        seen[arguments] = threading.get_ident()

    share = ctypes.CFUNCTYPE(None, type(function), integer, integer, *pointers)
    with spare_threads(2):
        share(symbols.address(threads.SHARE[1:]))(function, 6, 5, 1, 2, 3, 4)
    assert set(seen) == {(1, 2, 3, 4, panel) for panel in range(6)} and len(set(seen.values())) == 3


@pytest.mark.filterwarnings("ignore::pyro_samplers.SamplingWarning")
def test_chains_share_out_the_threads_and_a_seed_gives_the_same_draws():
    def model(x, y):
        slopes = pyro.sample("slopes", dist.Normal(x.new_zeros(x.shape[1]), 1.0).to_event(1))
        pyro.sample("y", dist.Bernoulli(logits=x @ slopes).to_event(1), obs=y)

    def run(chains, num_threads, blas):
        spare = set()
        torch.manual_seed(0)
        options = {"num_chains": chains, "num_threads": num_threads, "disable_progbar": True}
        kernel = PlainLangevin(model, step_size=1e-3)
        mcmc = MCMC(kernel, 5, 0, hook_fn=lambda *_: spare.add(threads._spare.value), **options)
        with threadpool_limits(blas):
            mcmc.run(x, y)
        return spare, mcmc.get_samples(group_by_chain=True)["slopes"][0]

    x, y = randn(8000, 140) / 100, torch.ones(8000).double()
    settings = {(1, 1, 4): 0, (1, 4, 4): 3, (1, 4, 2): 1, (1, 4, 1): 0, (2, 4, 4): 1, (3, 2, 4): 0}
    runs = [run(*setting) for setting in settings]
    assert [spare for spare, _ in runs] == [{count} for count in settings.values()]
    assert all(torch.equal(draws, runs[0][1]) for _, draws in runs)
    assert not torch.equal(runs[0][1][0], runs[0][1][-1]) and threads._spare.value == 0


def test_blas_stays_limited_until_the_last_of_overlapping_runs_ends():
    def counts():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    first, second = one_blas_thread(1), one_blas_thread(1)
    with threadpool_limits(3):
        first.__enter__()
        second.__enter__()
        first.__exit__(None, None, None)
        assert counts() <= {1}
        second.__exit__(None, None, None)
        assert counts() <= {3}
