"""Files that earlier releases wrote open whole, and go on."""

import shutil
from pathlib import Path

import pytest
import torch

from pyro_samplers.driver.checkpoint.file import VERSION
from tests.checks import assert_posterior
from tests.workflow.splitting import assert_same_run
from tests.workflow.stored_runs import FOLDER, RUNS, STORED_DRAWS, continued

#: The new draws of kernels that are slow or not exact, which are not held to the posterior.
FEW = {"walk": 40, "plain": 100, "sgld": 100}


def test_the_present_format_has_its_files():
    assert [name for name in RUNS if not (FOLDER / f"v{VERSION}-{name}.pt").exists()] == []


@pytest.mark.filterwarnings("ignore:The tuning in")  # a transition that has changed warms up again
@pytest.mark.parametrize("stored", sorted(FOLDER.glob("*.pt")), ids=lambda path: path.stem)
def test_stored_checkpoint_continues(stored, tmp_path):
    few = FEW.get(stored.stem.split("-")[1])
    mcmc = continued(Path(shutil.copy(stored, tmp_path)), few or 2000)
    if not few:
        assert_posterior(mcmc, {"mu": (1.5, 0.5), "rate": (2.0, 1.0)})
    draws = mcmc.get_samples(group_by_chain=True)
    for chain, record in enumerate(torch.load(stored, weights_only=True)["run"]["chains"]):
        for name in draws:
            assert torch.equal(draws[name][chain, :STORED_DRAWS], record["draws"][name])
        log_density = mcmc._diagnostics[chain]["sample stats"]["lp"][:STORED_DRAWS]
        assert log_density.tolist() == record["history"]["statistics"]["log_density"].tolist()
    # New draws differ between processors, so they are compared only with others made here.
    in_parts = continued(Path(shutil.copy(stored, tmp_path)), STORED_DRAWS + 2)
    in_parts.extend(mcmc.num_samples - in_parts.num_samples)
    assert_same_run(in_parts, mcmc)
