"""Maximum likelihood for energy-based models."""

import math
from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
import torch
from torch import distributions as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from pyro_samplers import SamplingWarning, TrainingDiverged, train_ebm
from pyro_samplers.energy import sampler
from pyro_samplers.energy.clusters import Clusters
from pyro_samplers.energy.sampler import ReplayBuffer
from tests.checks import MAX_STANDARD_ERRORS, Biased, assert_moments

unconverged = pytest.mark.filterwarnings("ignore:Training has not converged")


class Quadratic(nn.Module):
    def __init__(self, mean=0.0, precision=1.0):
        super().__init__()
        self.mean, self.precision = (nn.Parameter(torch.tensor(x)) for x in (mean, precision))

    def forward(self, x):
        return self.precision * (x - self.mean).square().reshape(len(x), -1).sum(1) / 2


def normal_data(count=2000):
    return 2 + 0.5 * torch.randn(count)


def train(energy, data, **options):
    return train_ebm(energy, data, **{"num_iterations": 3, "disable_progbar": True} | options)


def assert_right_temperature(energy, data):
    """Within the standard errors of the maximum-likelihood estimates."""
    errors = (energy.mean - 2) / 0.5, (energy.precision / 4).log() / math.sqrt(2)
    if not all(abs(error) * math.sqrt(len(data)) < MAX_STANDARD_ERRORS for error in errors):
        raise Biased(f"mean {energy.mean.item()}, precision {energy.precision.item()}")


@pytest.mark.filterwarnings("error::pyro_samplers.SamplingWarning")
@pytest.mark.parametrize("persistent", [True, False])
def test_a_quadratic_energy_itself_has_the_datas_mean_and_precision(persistent):
    energy, data = Quadratic(), normal_data()
    history = train(energy, data, num_iterations=300, num_steps=2, persistent=persistent)
    assert_right_temperature(energy, data)
    assert len(history.gap) == len(history.step_size) == len(history.acceptance) == 300
    assert_moments(history.samples[None], 2.0, 0.5)


@unconverged
def test_too_little_noise_in_the_steps_would_be_caught(monkeypatch):
    monkeypatch.setattr(torch, "randn_like", lambda x: 0.7 * torch.randn(x.shape))
    energy, data = Quadratic(2.0, 4.0), normal_data()
    train(energy, data, num_iterations=100, num_steps=2, jumps=False)
    with pytest.raises(Biased):
        assert_right_temperature(energy, data)


@pytest.mark.parametrize("restart_prob", [0.0, 1.0])
def test_chains_reach_the_model_only_if_they_persist(restart_prob):
    data = normal_data(1000)
    buffer = ReplayBuffer(Quadratic(), data.clone(), restart_prob, step_size=0.25)
    for _ in range(40):
        samples, *_ = buffer.draw(data, num_steps=1)
    assert buffer.step_size == pytest.approx(0.25)
    if restart_prob:
        assert samples.mean() > 1.4  # one step goes a quarter of the way from 2 to 0
    else:
        assert_moments(samples[None], 0.0, 1.0)


class TwoWells(nn.Module):
    """N(-6, 0.5) and N(6, 1) in each coordinate. Only their weights can be learned."""

    def __init__(self, logit=0.0):
        super().__init__()
        self.logit = nn.Parameter(torch.tensor(logit))

    def forward(self, x):
        left = (math.log(2) - 2 * (x + 6).square()).sum(1)
        return -torch.logaddexp(left + self.logit, -(x - 6).square().sum(1) / 2)


def two_modes(size, count=4000):
    noise = torch.randn(count, size)
    return torch.where(torch.rand(count, 1) < 0.8, noise / 2 - 6, noise + 6)


def assert_right_weights(energy, data):
    error = (energy.logit.sigmoid().item() - 0.8) / math.sqrt(0.8 * 0.2 / len(data))
    if abs(error) > MAX_STANDARD_ERRORS:
        raise Biased(f"the weight is {energy.logit.sigmoid().item()}")


@pytest.mark.filterwarnings("error::pyro_samplers.SamplingWarning")
@pytest.mark.parametrize("size, persistent", [(1, False), (10, True), (200, True)])
def test_far_modes_get_their_weights(size, persistent):
    energy, data = TwoWells(), two_modes(size, 4000 if size < 200 else 1000)
    train(energy, data, num_iterations=150, num_steps=1, persistent=persistent)
    assert_right_weights(energy, data)


@pytest.mark.filterwarnings("error::pyro_samplers.SamplingWarning")
def test_a_rare_mode_gets_its_weight():
    energy, noise, share = TwoWells(), torch.randn(4000, 2), 0.007
    is_rare = torch.randperm(len(noise))[:, None] < share * len(noise)
    train(energy, torch.where(is_rare, noise + 6, noise / 2 - 6), num_iterations=400, num_steps=1)
    error = math.sqrt(share / len(noise))
    assert abs(1 - energy.logit.sigmoid().item() - share) < MAX_STANDARD_ERRORS * error


@pytest.mark.parametrize("size", [60, 200])
def test_each_far_mode_gets_a_cluster_and_the_jumps_fit_it(size):
    centres = 3 * torch.randn(6, size)
    modes = torch.multinomial(torch.arange(2.0, 8).square(), 1500, replacement=True)
    clusters = Clusters(centres[modes] + torch.randn(1500, size))
    assert len(clusters) <= 12 and len(clusters.nearest(centres).unique()) == 6
    drawn = clusters.draw(2000)
    model = dist.Normal(centres, 1.0).log_prob(drawn[:, None]).sum(2).logsumexp(1) - math.log(6)
    assert (clusters.mixture.log_prob(drawn) - model).median() < 2


def test_steps_suit_a_narrow_mode_beside_a_wide_one():
    """The modes lie far apart in half of the coordinates, which the steps must not go by."""
    gap, widths = 40.0 * (torch.arange(50) % 2), torch.tensor([[0.1], [1.0]])
    modes = dist.Normal(torch.stack([0 * gap, gap]), widths)
    data = modes.sample((128,)).reshape(256, 50)

    def energy(x):
        return -modes.log_prob(x[:, None]).sum(2).logsumexp(1)

    buffer = ReplayBuffer(energy, data.clone(), 0.0, None, Clusters(data))
    for _ in range(25):
        moved, _ = buffer._step(data, 3)
    travelled = ((moved - data).reshape(128, 2, 50) / widths).square().mean(0)
    assert travelled.min() > 0.2


def test_chains_back_at_the_data_do_not_flee_a_mode_that_fits_it_poorly():
    data = two_modes(50, 1000)
    moved = torch.where(data < 0, data + 0.3, data)  # 0.6 of the left well's width
    buffer = ReplayBuffer(TwoWells(math.log(4)), moved.clone(), 1.0, 0.05, Clusters(moved))
    share = float((buffer.draw(moved, num_steps=30)[0][:, 0] < 0).double().mean())
    assert share > 0.8 - MAX_STANDARD_ERRORS * math.sqrt(0.8 * 0.2 / 1000)


@pytest.mark.parametrize("is_tested", [True, False])
def test_steps_that_differ_between_clusters_keep_the_model(is_tested, monkeypatch):
    if not is_tested:
        monkeypatch.setattr(sampler, "_tested", lambda proposed, rows, _: (proposed, 1.0))
    points = torch.randn(20_000, 1)
    buffer = ReplayBuffer(Quadratic(), points, 0.0, None, Clusters(torch.randn(40, 1)))
    steps = torch.where(torch.arange(len(buffer.log_epsilons)) == 0, -0.5, 0.0)
    for _ in range(10):
        buffer.log_epsilons = steps.clone()
        points, _ = buffer._step(points, 1)
    with nullcontext() if is_tested else pytest.raises(Biased):
        assert_moments(points[None], 0.0, 1.0)


@unconverged
def test_langevin_steps_alone_do_not_weigh_far_modes():
    energy, data = TwoWells(), two_modes(1)
    train(energy, data, num_iterations=150, num_steps=1, persistent=False, jumps=False)
    with pytest.raises(Biased):
        assert_right_weights(energy, data)


@pytest.mark.parametrize(
    "size, message", [(2, "in other clusters than the data"), (500, "of the jumps were accepted")]
)
def test_weights_that_were_not_learned_warn(size, message):
    energy = TwoWells(-size * math.log(2))  # wells of one depth, so that the gap shows nothing
    optimizer = torch.optim.SGD(energy.parameters(), 0.0)
    options = {"batch_size": 256 if size == 2 else 16, "optimizer": optimizer, "num_steps": 1}
    with pytest.warns(SamplingWarning, match=message):
        train(energy, two_modes(size, 16 if size > 2 else 1000), num_iterations=20, **options)


FORMS = {
    "list": lambda x: x.tolist(),
    "list of tensors": list,
    "array": lambda x: x.numpy().astype(np.float64)[::-1],
    "frame": lambda x: pd.DataFrame(x.numpy()),
    "integers": lambda x: x.long(),
    "iterator of just enough": lambda x: iter([x] * 5),
    "dataset": TensorDataset,
    "loader": lambda x: DataLoader(x, batch_size=49),
    "labelled loader": lambda x: DataLoader(TensorDataset(x, torch.arange(50)), batch_size=32),
}


@unconverged
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("form", FORMS)
def test_data_in_any_form(form, dtype):
    energy, data = Quadratic().to(dtype), torch.tensor([[2.0, 3.0], [3.0, 2.0]] * 25)
    kept = data.clone()
    history = train(energy, FORMS[form](data), buffer_size=64, num_steps=2)
    assert (history.samples.shape, history.samples.dtype) == ((64, 2), dtype)
    assert history.data_energy[0] == 6.5 and energy.mean != 0 and torch.equal(data, kept)


class Awkward(nn.Module):
    """Recurrent layers and branches on values do not suit vmap."""

    def __init__(self):
        super().__init__()
        self.recurrent, self.norm = nn.GRU(2, 4, batch_first=True), nn.BatchNorm1d(4)

    def forward(self, x):
        if x.isnan().any():
            raise ValueError
        return self.norm(self.recurrent(x)[0][:, -1]).sum(1) + x.square().sum((1, 2))


@unconverged
def test_any_module_trains_and_a_seed_repeats_it():
    gaps = []
    for _ in range(2):
        torch.manual_seed(1)
        energy = Awkward()
        gaps.append(train(energy, torch.randn(100, 3, 2), batch_size=16).gap)
    assert gaps[0] == gaps[1]
    assert energy.norm.training and energy.norm.num_batches_tracked == 3  # none from sampling


@unconverged
def test_an_update_is_the_gradient_of_the_likelihood():
    energy, data = Quadratic(), normal_data(64)
    optimizer = torch.optim.SGD(energy.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    options = {"optimizer": optimizer, "scheduler": scheduler, "buffer_size": 64}
    samples = train(energy, DataLoader(data, 64), num_iterations=1, **options).samples
    torch.testing.assert_close(energy.mean.data, 0.1 * (data - samples).mean())
    torch.testing.assert_close(energy.precision.data, 1 + 0.05 * (samples**2 - data**2).mean())
    assert scheduler.get_last_lr() == [0.05]


@unconverged
def test_an_optimiser_that_needs_a_closure_and_the_progress_bar(capsys):
    energy = Quadratic()
    optimizer = torch.optim.LBFGS(energy.parameters(), 0.01, max_iter=2)
    assert len(train_ebm(energy, normal_data(), num_iterations=3, optimizer=optimizer).gap) == 3
    assert energy.mean > 0 and "3/3" in capsys.readouterr().err


class Slope(Quadratic):
    def forward(self, x):
        return 1e5 * self.precision * x.double()


class Rooted(Quadratic):
    def forward(self, x):
        return super().forward(x) + self.mean.sqrt()


@pytest.mark.parametrize(
    "energy, rate, fault",
    [
        (Quadratic(), 10.0, "lost the model"),
        (Slope(), 1e-20, "run away"),
        (Quadratic(precision=math.nan), 0.1, "the energy is not finite"),
        (Rooted(), 0.1, "the gradient is not finite"),
    ],
)
def test_divergence_stops_before_the_update(energy, rate, fault):
    optimizer = torch.optim.SGD(energy.parameters(), rate)
    with pytest.raises(TrainingDiverged, match=fault) as raised:
        train(energy, normal_data(), optimizer=optimizer, num_iterations=50, jumps=False)
    assert f"iteration {len(raised.value.history.gap)}:" in str(raised.value)
    assert energy.mean.isfinite()


@pytest.mark.parametrize(
    "options, message", [({}, "has not converged"), ({"step_size": 1e3}, "Only 0% of the")]
)
def test_an_untrained_energy_warns(options, message):
    with pytest.warns(SamplingWarning, match=message):
        train(Quadratic(), normal_data(), num_iterations=10, **options)


class Detached(Quadratic):
    def forward(self, x):
        return super().forward(x.detach())


@pytest.mark.parametrize(
    "options, message",
    [
        ({"energy": torch.square}, "must be a torch.nn.Module"),
        ({"energy": Quadratic().requires_grad_(False)}, "nothing to train"),
        ({"energy": nn.Linear(1, 2)}, "one number for each row"),
        ({"energy": Detached()}, "no gradient with respect to its input"),
        ({"data": []}, "data is empty"),
        ({"data": [1.0, math.nan]}, "data holds NaN"),
        ({"data": "points.csv"}, "data must be a tensor of numbers"),
        ({"data": iter([torch.ones(4, 1)])}, "has run out"),
        ({"data": iter([torch.ones(4, 1), torch.ones(4, 2)])}, r"shape \(1,\), and then \(2,\)"),
        ({"optimizer": torch.optim.Adam}, "must be an instance"),
        ({"optimizer": torch.optim.Adam(Quadratic().parameters())}, "the energy's parameters"),
        ({"scheduler": "cosine"}, "together with its optimizer"),
        ({"restart_prob": 2}, "restart_prob"),
        ({"num_steps": 0}, "num_steps"),
        ({"step_size": -1}, "step_size"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        train(**{"energy": Quadratic(), "data": torch.randn(20, 1)} | options)
