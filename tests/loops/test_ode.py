import math

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy.integrate import solve_ivp
from torch.testing import assert_close

from pyro_samplers import Langevin, ModelError, SolverError, odeint, scan, to_arviz
from pyro_samplers.compiler import compile_function
from tests.checks import assert_moments
from tests.loops.models import in_torch, natively
from tests.running import draws_of, each_backend, run


@pytest.fixture(autouse=True)
def in_float64():
    torch.set_default_dtype(torch.float64)


def predation(p):
    def slope(t, y):
        return torch.stack([(p[0] - p[1] * y[1]) * y[0], (p[1] * y[0] - p[2]) * y[1]])

    return slope, 5 * p[1:], torch.tensor([0.0, 0.5, 0.5, 3.0, 7.0])


def forced_backwards(p):
    """The start and the times vary too."""
    return lambda t, y: p[0] * (3 * t).sin() - y, p[1], torch.stack([p[2], 0.1 * p[0], -p[1]])


def matrices(p):
    turn = torch.outer(p, p.flip(0)) - 2 * torch.eye(3)
    return lambda t, y: turn @ y.tanh(), torch.ones(3, 4).cumsum(1), torch.linspace(0, 2, 4)


def overshooting(p):
    """Steps grow while nothing happens, and then fail with NaN."""
    return lambda t, y: -40 * p[0] * (t - 3).relu() * y.sqrt() ** 2, p[1:], torch.tensor([0, 3.4])


PROBLEMS = [predation, forced_backwards, matrices, overshooting]
POINT = [1.1, 0.4, 0.9]


def solved(problem, p, **options):
    return odeint(*problem(p), **options)


def by_scipy(problem, p):
    slope, y0, t = problem(p)

    def flat(t, y):
        y = np.abs(y) if problem is overshooting else y
        return slope(torch.tensor(t), torch.tensor(y).view(y0.shape)).reshape(-1).numpy()

    span, start = t[[0, -1]].tolist(), y0.reshape(-1).numpy()
    found = solve_ivp(flat, span, start, "DOP853", dense_output=True, rtol=1e-12, atol=1e-13)
    return torch.tensor(found.sol(t.numpy()).T).reshape(len(t), *y0.shape)


def on(backend, function):
    """It is recorded at another point than it is tested at."""
    return compile_function(function, (torch.ones(3),)) if backend == "native" else function


@each_backend
@pytest.mark.parametrize("problem", PROBLEMS)
def test_values_are_scipys_and_gradients_are_its_differences(problem, backend):
    point = torch.tensor(POINT)
    expected = by_scipy(problem, point)
    weights = torch.randn_like(expected)

    def with_gradient(p):
        solution = solved(problem, p.requires_grad_(), rtol=1e-9, atol=1e-11)
        return solution.detach(), torch.autograd.grad((weights * solution).sum(), p)[0]

    solution, gradient = on(backend, with_gradient)(point.clone())
    assert_close(solution, expected, rtol=1e-7, atol=1e-8)
    rises = [
        by_scipy(problem, point + h) - by_scipy(problem, point - h) for h in 1e-4 * torch.eye(3)
    ]
    differences = torch.stack([(weights * rise).sum() / 2e-4 for rise in rises])
    assert_close(gradient, differences, rtol=1e-5, atol=1e-6)


@each_backend
def test_at_a_loose_tolerance_the_gradient_is_that_of_the_computed_solution(backend):
    def with_gradient(p):
        total = solved(predation, 3 * p.requires_grad_(), rtol=1e-2, atol=1e-2).sum()
        return total.detach(), torch.autograd.grad(total, p)[0]

    function, point = on(backend, with_gradient), torch.tensor(POINT)
    rises = [function(point + h)[0] - function(point - h)[0] for h in 1e-7 * torch.eye(3)]
    assert_close(function(point)[1], torch.stack(rises) / 2e-7, rtol=1e-5, atol=1e-5)


def test_the_error_and_the_work_follow_the_tolerance():
    slope, y0, t = predation(torch.tensor(POINT))
    exact, counts = by_scipy(predation, torch.tensor(POINT)), []
    for tolerance in 1e-4, 1e-9:
        calls = []
        counted = lambda *args, calls=calls: calls.append(None) or slope(*args)  # noqa: E731
        found = odeint(counted, y0, t, rtol=tolerance, atol=tolerance)
        assert (found - exact).abs().max() < 100 * tolerance
        counts.append(len(calls))
    assert 3 < counts[1] / counts[0] < 10  # a method of order 5 needs at most ten times the steps


def test_members_of_a_vmap_take_their_own_steps():
    points = torch.tensor([POINT, [3.0, 1.0, 2.0]])
    one_by_one = torch.stack([solved(predation, p) for p in points])
    assert_close(torch.vmap(lambda p: solved(predation, p))(points), one_by_one)


def test_tuples_float32_and_one_time():
    y0, t = (torch.ones(2).float(), torch.zeros(()).float()), torch.tensor([0.0, 1.0]).float()
    decay, clock = odeint(lambda t, y: (-y[0], t), y0, t, options={"first_step": 0.1})
    assert_close(decay, (-t).exp()[:, None].expand(2, 2))
    assert_close(clock, t**2 / 2)
    assert odeint(lambda t, y: y, y0[0], t[:1]).tolist() == [[1, 1]]


@pytest.mark.parametrize(
    "solve",
    [
        lambda p: solved(predation, 20 * p, options={"max_num_steps": 30}),
        lambda p: odeint(lambda t, y: y * y, p, torch.tensor([0.0, 0.1, 2.0, 3.0])),
        lambda p: odeint(lambda t, y: (y - 1).sqrt(), p, torch.arange(3.0)),
    ],
    ids=["too many steps", "blows up", "not a number"],
)
def test_a_solve_that_fails_raises_or_is_all_nan(solve):
    point = torch.tensor(POINT)
    with pytest.raises(SolverError, match="max_num_steps"):
        solve(point)
    assert on("native", solve)(point).isnan().all()
    assert torch.vmap(solve)(point[None]).isnan().all()


def decay(y, limit=10_000):
    rate = pyro.sample("rate", dist.LogNormal(0.0, 1.0))
    times, options = torch.arange(len(y) + 1.0), {"max_num_steps": limit}
    x = odeint(lambda t, x: -rate * x, torch.ones(()), times, rtol=1e-4, options=options)
    pyro.sample("y", dist.Normal(x[1:], 0.1).to_event(), obs=y)


def test_beyond_the_bound_the_density_is_zero():
    y, far = torch.tensor([0.6, 0.4]), torch.tensor([9.0])
    native, target = natively(decay, y, 50)
    assert native(far).log_density == -math.inf < native(far / 9).log_density
    _, potential, _, _ = pyro.infer.mcmc.util.initialize_model(decay, (y, 50))
    assert pyro.ops.integrator.potential_grad(potential, {"rate": far[0]})[1].isnan()
    with pytest.raises(ModelError, match="max_num_steps=1 "):
        in_torch(decay, y, 1)


@pytest.mark.parametrize(("backend", "draws"), [("native", 4000), ("torch", 400)])
def test_a_posterior_agrees_with_quadrature(backend, draws):
    y, logs = torch.tensor([0.6]), torch.linspace(-6, 3, 2000)
    weights = (-(logs**2) / 2 - ((-logs.exp()).exp() - y) ** 2 / 0.02).softmax(0)
    mean = weights @ logs
    mcmc = run(Langevin(decay, backend=backend), y, draws=draws, warmup=100)
    assert_moments(draws_of(mcmc, "rate").log(), mean, (weights @ (logs - mean) ** 2).sqrt())
    expected = dist.Normal((-draws_of(mcmc, "rate")).exp(), 0.1).log_prob(y)
    found = torch.tensor(to_arviz(mcmc).log_likelihood["y"].values)
    assert_close(found, expected, rtol=0, atol=0.01)


def test_a_solver_inside_a_scan_has_the_gradient_of_the_closed_form():
    def dosing(solve, doses):
        rate = pyro.sample("rate", dist.LogNormal(0.0, 0.5))

        def step(x, dose):
            x = solve(rate * (1 + dose), x + dose)
            pyro.sample("y", dist.Normal(x, 0.1), obs=dose / 2)
            return x, None

        scan(step, rate, doses)

    def numerically(rate, x):
        return odeint(lambda t, x: -rate * x, x, torch.tensor([0, 0.5, 1]), rtol=1e-10)[-1]

    doses, position = torch.rand(5), torch.tensor([0.3])
    exact = in_torch(dosing, lambda rate, x: x * (-rate).exp(), doses)[0](position)
    assert_close(natively(dosing, numerically, doses)[0](position), exact, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"method": "rk4"}, "only the method"),
        ({"options": {"step_size": 0.1}}, "not step_size"),
        ({"options": {"max_num_steps": 0}}, "max_num_steps must be"),
        ({"event_fn": torch.sub}, "does not support"),
        ({"atol": 0.0}, "atol must be positive"),
        ({"t": torch.ones(2, 2)}, "one dimension"),
        ({"func": lambda t, y: y.sum()}, r"shape \(2,\), not \(\)"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        odeint(**{"func": lambda t, y: y, "y0": torch.ones(2), "t": torch.arange(2.0)} | changes)
