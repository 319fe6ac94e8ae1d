"""Files that earlier code wrote. Never change them or the model; for a new format, add files.

``python -m tests.workflow.test_stored_checkpoints`` writes those that are missing.
"""

import shutil
from pathlib import Path

import pyro
import pyro.distributions as dist
import pytest
import torch

from pyro_samplers import SIR, Langevin
from pyro_samplers.driver.checkpoint.file import VERSION
from tests.checks import assert_posterior
from tests.workflow.splitting import assert_same_run, seeded

FOLDER = Path(__file__).with_name("checkpoints")
KERNELS = {"langevin": Langevin, "sir": SIR}
STORED_DRAWS = 20


def model(y):
    mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
    pyro.sample("rate", dist.Gamma(4.0, 2.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(mu, 1.0), obs=y)


def continued(path, draws):
    kernel = KERNELS[path.stem.split("-")[1]](model)
    return seeded(kernel, torch.tensor([1.0, 2.0, 3.0]), draws=draws, checkpoint=path)


def test_the_present_format_has_its_files():
    assert [name for name in KERNELS if not (FOLDER / f"v{VERSION}-{name}.pt").exists()] == []


@pytest.mark.filterwarnings("error:The tuning in")  # a renamed field would cost users a warm-up
@pytest.mark.parametrize("stored", sorted(FOLDER.glob("*.pt")), ids=lambda path: path.stem)
def test_stored_checkpoint_continues(stored, tmp_path):
    mcmc = continued(Path(shutil.copy(stored, tmp_path)), 2000)
    assert_posterior(mcmc, {"mu": (1.5, 0.5), "rate": (2.0, 1.0)})
    draws = mcmc.get_samples(group_by_chain=True)
    for chain, record in enumerate(torch.load(stored, weights_only=True)["run"]["chains"]):
        for name in draws:
            assert torch.equal(draws[name][chain, :STORED_DRAWS], record["draws"][name])
    # New draws differ between processors, so they are compared only with others made here.
    in_parts = continued(Path(shutil.copy(stored, tmp_path)), 1000)
    in_parts.extend(1000)
    assert_same_run(in_parts, mcmc)


if __name__ == "__main__":
    for name in KERNELS:
        if not (path := FOLDER / f"v{VERSION}-{name}.pt").exists():
            continued(path, STORED_DRAWS)
