"""Without a GPU, the tests of batches run on the stand-in, which needs a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.device import stand_in


@pytest.mark.skipif(not stand_in.IS_POSSIBLE, reason="this torch has no devices written in Python")
@pytest.mark.skipif("DEVICE" in os.environ, reason="a device was chosen")
def test_batches_on_the_stand_in():
    tests = Path(__file__).with_name("test_batches.py")
    # test_vectorised.py holds the other transitions to no reads at all, and more cheaply.
    chosen = "MALA or not twice_for_a_block"
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-k", chosen, str(tests)]
    done = subprocess.run(
        command, env=os.environ | {"DEVICE": "standin"}, capture_output=True, text=True
    )
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout + done.stderr
