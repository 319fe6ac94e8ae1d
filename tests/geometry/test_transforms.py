"""Each learned transform against autograd, and the sparse metric against its dense matrix."""

import math

import numpy as np
import pytest
import scipy
import torch
from pyro.distributions.constraints import positive_ordered_vector
from torch.distributions import biject_to

from pyro_samplers.geometry import LocationScale, Sparse, as_torch
from pyro_samplers.geometry.eigenbasis import Linear
from pyro_samplers.geometry.fit import Fit
from pyro_samplers.geometry.local_scales import LocalScales
from pyro_samplers.geometry.log_gaps import LogGaps
from pyro_samplers.geometry.metric import unit_metric
from pyro_samplers.geometry.rotation import find_rotation
from pyro_samplers.geometry.skew import Skew, fit_skew
from pyro_samplers.geometry.transform import Composed

SIZE = 16


def noise(*shape):
    return torch.randn(shape, dtype=torch.float64)


def location_scale(limit=math.inf):
    columns = torch.tensor([7, 2, 10])
    rows = [noise(count, SIZE).index_fill(1, columns, 0) / 3 for count in (4, 4, 3, 3, 1)]
    limits = torch.tensor([[-limit] * 3, [limit] * 3], dtype=torch.float64)
    is_centred = (noise(SIZE) > 0).double()
    return LocationScale(
        columns, noise(3), noise(3).exp(), *rows[:4], rows[4][0], is_centred, limits
    )


def local_scales(q=0.5):
    shared = torch.zeros(SIZE, dtype=torch.float64).index_fill(0, torch.tensor([11]), 0.7)
    power, cap, q = torch.tensor([2.0, 1.0, q], dtype=torch.float64)
    return LocalScales(6, 1, shared, power, cap, q, noise(5), noise(5), noise(5))


def informed(design, most_dense=SIZE):
    """The rotation for coefficients with a standard normal prior and this design."""
    size = design.shape[1]
    precision = np.eye(size) + design.T @ design
    x = np.random.default_rng(0).multivariate_normal(np.zeros(size), np.linalg.inv(precision), 50)
    fit = Fit(x, -x @ precision, np.zeros(50), unit_metric(np.ones(size)), 1.0)
    sites, random = np.zeros(size, int), np.random.default_rng(1)
    return find_rotation(lambda x: -x @ precision, fit, sites, random, most_dense)


def rotation():
    return informed(10 * noise(3, SIZE).numpy())


def skew():
    power = torch.tensor([0.5, 1.0, 1.4], dtype=torch.float64)
    return Skew(torch.tensor([7, 2, 10]), noise(3), noise(3).exp(), power)


def linear():
    basis = noise(SIZE, SIZE)
    basis /= basis.det().abs() ** (1 / SIZE)
    return Linear(basis, basis.inverse())


TRANSFORMS = {
    "location and scale": location_scale,
    "limited": lambda: location_scale(0.3),
    "padded": lambda: location_scale().padded(),
    "non-centred local scales": local_scales,
    "centred local scales": lambda: local_scales(0.0),
    "rotation": rotation,
    "skew": skew,
    "linear": linear,
    "log gaps": lambda: LogGaps(torch.arange(3, 11).reshape(2, 4)),
    "composed": lambda: Composed(local_scales(), location_scale()),
}


@pytest.mark.parametrize("make", TRANSFORMS.values(), ids=TRANSFORMS)
def test_inverse_determinant_and_pullback_agree_with_autograd(make):
    transform, rows = make(), noise(4, SIZE)
    for z, gradient in zip(rows, noise(4, SIZE), strict=True):
        x, log_det, pullback = transform.forward(z.requires_grad_())
        back = transform.inverse(x)
        torch.testing.assert_close(back[:2], (z, log_det))
        jacobian = torch.autograd.functional.jacobian(lambda z: transform.forward(z)[0], z)
        torch.testing.assert_close(log_det, jacobian.slogdet()[1])
        (expected,) = torch.autograd.grad(gradient @ x + log_det, z)
        torch.testing.assert_close(pullback(gradient), expected)
        torch.testing.assert_close(back.pullback(gradient), expected)
    one_by_one = torch.stack([transform.forward(z).pullback(z) for z in rows])
    torch.testing.assert_close(transform.forward(rows).pullback(rows), one_by_one)


def test_log_gaps_are_those_of_the_vector_that_pyro_makes():
    z = noise(5, 4)
    y = biject_to(positive_ordered_vector)(LogGaps(torch.arange(4)[None]).forward(z).point)
    torch.testing.assert_close(y, z.exp().cumsum(-1))


def test_padding_changes_nothing():
    transform, z = location_scale(1.0), noise(5, SIZE)
    torch.testing.assert_close(transform.padded().forward(z)[:2], transform.forward(z)[:2])


@pytest.mark.parametrize("size, most_dense", [(SIZE, SIZE), (100, 0)], ids=["whole", "low rank"])
def test_a_rotation_leaves_only_three_coordinates_informed(size, most_dense):
    design = 10 * noise(3, size)
    axes = informed(design.numpy(), most_dense).forward(torch.eye(size, dtype=torch.float64))[0]
    torch.testing.assert_close(axes @ axes.T, torch.eye(size, dtype=torch.float64))
    assert ((design @ axes.T).abs().amax(0) > 1e-6).sum() == 3
    assert informed(10 * np.eye(size)[:3], most_dense) is None  # the elements themselves will do


def test_the_skew_of_a_log_scale_is_found_and_a_normal_is_left_alone():
    normal, scale = noise(2, 300).numpy()
    x, gradients = np.c_[normal, np.log(np.abs(scale))], np.c_[-normal, 1 - scale**2]
    fit = Fit(x, gradients, np.zeros(300), unit_metric(np.ones(2)), 1.0)
    found = fit_skew(fit, torch.arange(2), *map(torch.from_numpy, (x.mean(0), x.std(0))), 2)
    assert found.power.tolist() == [1.0, 1.5]


def test_a_sparse_metric_is_its_dense_factor_in_numpy_and_in_torch():
    random = np.random.default_rng(0)
    lower = scipy.sparse.random_array((SIZE, SIZE), density=0.3, random_state=random) + 2 * np.eye(
        SIZE
    )
    metric = Sparse.of_cholesky(np.tril(lower), random.permutation(SIZE))._replace(
        directions=np.linalg.qr(random.normal(size=(SIZE, 2)))[0].T,
        stretch=np.array([3.0, 0.2]),
        diagonal=random.uniform(0.5, 2, SIZE),
    )
    factor, x = metric.colour(np.eye(SIZE)).T, random.normal(size=SIZE)
    assert metric.log_volume() == pytest.approx(np.linalg.slogdet(factor)[1])
    expected = {
        "colour": factor @ x,
        "whiten": np.linalg.solve(factor, x),
        "whiten_gradient": factor.T @ x,
        "colour_gradient": np.linalg.solve(factor.T, x),
    }
    for name, result in expected.items():
        np.testing.assert_allclose(getattr(metric, name)(x), result)
        np.testing.assert_allclose(getattr(as_torch(metric, "cpu"), name)(torch.tensor(x)), result)
