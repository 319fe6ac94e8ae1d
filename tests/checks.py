"""Checks on draws whose tolerance is their own Monte Carlo error.

Draws have shape (chains, draws, ...), and expected values broadcast against the rest.
"""

import torch

MAX_STANDARD_ERRORS = 4.5
# A chain that hardly moves has standard errors wide enough to hide any fault.
LEAST_ESS = 30


class Biased(AssertionError):
    """An estimate is further from the truth than Monte Carlo error explains."""


def assert_mean(draws, expected, name="mean", least_ess=LEAST_ESS):
    draws = _float64(draws)
    errors = (draws.mean((0, 1)) - _float64(expected)) / _standard_error(draws, name, least_ess)
    _assert_small(errors, name, draws.mean((0, 1)), expected)


def assert_moments(draws, mean, sd, name="draws"):
    """The draws need a finite fourth moment."""
    assert_mean(draws, mean, f"mean of {name}")
    squares = (_float64(draws) - _float64(mean)).square()
    variance, label = squares.mean((0, 1)), f"sd of {name}"
    # The error of a variance is skewed, and that of its logarithm much less so.
    errors = (variance / _float64(sd) ** 2).log() * variance / _standard_error(squares, label)
    _assert_small(errors, label, variance.sqrt(), sd)


def assert_posterior(mcmc, answer):
    """``answer`` has a (mean, sd) pair for each site to check."""
    draws = mcmc.get_samples(group_by_chain=True)
    for name, (mean, sd) in answer.items():
        assert_moments(draws[name], mean, sd, name)


def assert_probability(events, probability, name="probability"):
    """The spread comes from ``probability``, so that a rare event need not occur."""
    events = _float64(events)
    ess = _ess(events, name) if events.std() > 0 else events.numel()
    errors = (events.mean() - probability) / (probability * (1 - probability) / ess) ** 0.5
    _assert_small(errors, name, events.mean(), probability)


def _standard_error(draws, name, least_ess=LEAST_ESS):
    return draws.std((0, 1)) / _ess(draws, name, least_ess).sqrt()


def _ess(draws, name, least_ess=LEAST_ESS):
    """By Geyer's initial monotone sequence. Pyro's own takes time quadratic in the draws."""
    chains, count = draws.shape[:2]
    power = torch.fft.rfft(draws - draws.mean((0, 1)), 2 * count, dim=1).abs().square()
    covariances = torch.fft.irfft(power.mean(0), dim=0)[: count // 2 * 2]
    pairs = (covariances[::2] + covariances[1::2]) / covariances[0]
    time = 2 * pairs.clamp(min=0).cummin(0).values.sum(0) - 1
    ess = chains * count / time.clamp(min=1)  # less than 1 is too noisy to rely on
    assert (ess >= least_ess).all(), f"{name}: an ESS of {ess} is too small to judge by"
    return ess


def _assert_small(errors, name, found, expected):
    if not (errors.abs() <= MAX_STANDARD_ERRORS).all():
        worst = float(errors.abs().max())
        raise Biased(f"{name} is {found}, not {expected}: {worst:.1f} standard errors off")


def _float64(value):
    return torch.as_tensor(value, dtype=torch.float64)
