"""Data of another type score as clean data do, or are refused with the cause."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch

from pyro_samplers import Langevin, ModelError, to_arviz
from pyro_samplers.target import ModelTarget
from tests.running import run
from tests.target.models import Y, log_density, observing

FLAGS, COUNTS = torch.tensor([0.0, 1.0, 1.0]), torch.tensor([255.0, 0.0, 128.0])


def coins(x):
    return dist.MixtureSameFamily(dist.Categorical(Y), dist.Bernoulli(logits=x * Y))


@pytest.mark.parametrize(
    "make, data, dtype",
    [
        (lambda x: dist.Bernoulli(logits=x), FLAGS, torch.bool),
        (lambda x: dist.Bernoulli(x.sigmoid()), FLAGS, torch.int64),
        (lambda x: dist.Bernoulli(logits=x * Y).to_event(1), FLAGS, torch.int8),
        (coins, FLAGS, torch.int32),
        (lambda x: dist.Binomial(1, logits=x), FLAGS, torch.bool),
        (lambda x: dist.Categorical(logits=x * Y), FLAGS, torch.bool),
        (lambda x: dist.Poisson(x.exp()), COUNTS, torch.uint8),
        (lambda x: dist.BetaBinomial(x.exp(), 1.0, 255), COUNTS, torch.uint8),
        (lambda x: dist.Normal(x, 1.0), COUNTS, torch.bfloat16),
        (lambda x: dist.Gamma(x.exp(), 1.0), Y, torch.float16),
    ],
)
def test_data_of_any_dtype(make, data, dtype):
    expected = log_density(observing(make, data), 0.3)
    assert log_density(observing(make, data.to(dtype)), 0.3) == pytest.approx(expected)


def test_boolean_data_compile_and_export():
    model = observing(lambda x: dist.Bernoulli(logits=x), FLAGS.bool(), plate=3)
    mcmc = run(Langevin(model, backend="native"), draws=200)
    assert np.isfinite(to_arviz(mcmc)["log_likelihood"]["y"].values).all()


@pytest.mark.parametrize(
    "mean, data, plate, message",
    [
        (lambda x: x * Y, Y[:, None], 3, r"'y' have shape \(3, 1\).*count 3 times"),
        (lambda x: x * Y, Y[:, None], None, "'y'.*count 3 times"),
        (lambda x: x * Y[:, None], Y, 3, "'y'.*count 3 times"),
        (lambda x: x, Y[:, None], 3, "'y'.*count 3 times"),
        (lambda x: x, Y, 4, "'y'.*do not match"),
        (lambda x: x, Y[:0], 0, "Plate 'rows' has size 0"),
        (lambda x: x * pd.Series([1.0, 2.0, 3.0]), Y, 3, "test_mistakes.py, line.*pandas"),
        (lambda x: np.ones(3) * x, Y, 3, "line.*NumPy"),
        (lambda x: x * [1.0, 2.0, 3.0], Y, 3, "line.*a list"),
        (lambda x: x * Y.bfloat16(), Y, 3, r"'y'.*bfloat16.*float\(\)"),
        (lambda x: Y.double()[:, None] @ x[None], Y, 3, "line.*dtype"),
    ],
)
def test_mistakes_are_named(mean, data, plate, message):
    with pytest.raises(ModelError, match=message):
        ModelTarget(observing(lambda x: dist.Normal(mean(x), 1.0), data, plate))


def test_data_may_repeat_where_that_is_declared_or_they_are_one_number():
    def model():
        x = pyro.sample("x", dist.Normal(0.0, 1.0))
        pyro.sample("zeros", dist.Normal(x * Y, 1.0), obs=torch.tensor(0.0))
        with pyro.plate("columns", 3):
            pyro.sample("vector", dist.Normal(x * Y, 1.0).to_event(1), obs=Y)
            with pyro.plate("rows", 3):
                pyro.sample("grid", dist.Normal(x, 1.0), obs=Y[:, None])

    assert np.isfinite(log_density(model, 0.0))


def test_a_users_log_prob_may_take_its_data_in_a_column():
    class Columns(dist.Normal):
        def log_prob(self, value):
            return super().log_prob(value[:, 0])

    expected = log_density(observing(lambda x: dist.Normal(x * Y, 1.0), Y), 0.3)
    assert log_density(observing(lambda x: Columns(x * Y, 1.0), Y[:, None]), 0.3) == expected


def test_other_exceptions_keep_their_type():
    with pytest.raises(TypeError, match="has no len"):
        ModelTarget(observing(lambda x: len(3), Y))
