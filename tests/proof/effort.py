"""How long the proofs run."""

import os

LONG = bool(os.environ.get("CALIBRATE"))


def sized(short, long):
    return long if LONG else short
