"""Each of torch's own samples of an operator is refused, or has torch's value and gradient."""

import subprocess
import sys

from tests.proof.effort import sized

HANDFUL = "cumsum gather logsumexp scatter_add var where".split()


def test_operator_samples():
    arguments = sized(["4", *HANDFUL], ["48"])
    program = [sys.executable, "-m", "tests.proof.operator_samples", *arguments]
    assert subprocess.run(program).returncode == 0
