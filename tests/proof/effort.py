"""How long the proofs run."""

import os

from tests.checks import LEAST_ESS

LONG = bool(os.environ.get("CALIBRATE"))


def sized(short, long):
    return long if LONG else short


def least_ess(count):
    """From a hundred values, even independent ones, the estimate is often a third of that."""
    return min(count / 20, LEAST_ESS)
