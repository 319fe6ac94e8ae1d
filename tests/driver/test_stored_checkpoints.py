"""Files that earlier releases wrote open whole, and go on."""

import importlib
import pkgutil
import shutil
import warnings
from pathlib import Path

import pytest
import torch

from pyro_samplers import transitions
from pyro_samplers.driver.checkpoint.file import VERSION
from pyro_samplers.driver.checkpoint.kinds import TAGS
from tests.checks import assert_posterior
from tests.driver.splitting import assert_same_run
from tests.driver.stored_runs import FOLDER, RUNS, STORED_DRAWS, continued

#: The new draws of kernels that are slow or not exact, which are not held to the posterior.
FEW = {"walk": 40, "plain": 100, "sgld": 100}
#: Their transitions have changed. All others keep their tuning.
WARM_UP_AGAIN = {"v1-nuts", "v1-rejection"}
#: Tuples that no chain's transition holds.
NEVER_STORED = {"Stats", "Trajectory", "Phase", "Dynamics", "Mode", "Weighted", "Ascent"}
NEVER_STORED |= {"Path", "PathTerms", "PriorStart", "ProposalStart"}


def test_every_part_of_a_transition_has_a_tag():
    names = [f"{transitions.__name__}.{x.name}" for x in pkgutil.iter_modules(transitions.__path__)]
    items = [x for name in names for x in vars(importlib.import_module(name)).values()]
    tuples = {x for x in items if isinstance(x, type) and issubclass(x, tuple)}
    untagged = {x.__name__ for x in tuples - TAGS.keys() if x.__module__ in names}
    assert {name for name in untagged if not name.startswith("_")} == NEVER_STORED


def test_the_present_format_has_its_files():
    assert [name for name in RUNS if not (FOLDER / f"v{VERSION}-{name}.pt").exists()] == []


@pytest.mark.parametrize("stored", sorted(FOLDER.glob("*.pt")), ids=lambda path: path.stem)
def test_stored_checkpoint_continues(stored, tmp_path):
    few = FEW.get(stored.stem.split("-")[1])
    if stored.stem in WARM_UP_AGAIN:
        warnings.filterwarnings("ignore", "The tuning in")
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
