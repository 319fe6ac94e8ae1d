"""The discrete examples as they are, and how their draws are judged."""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor

from benchmarks.reference.database import Arrays
from models import DISCRETE_EXAMPLES
from models.common import Answer

# An indicator that is all but certain changes too seldom for its ESS or error to be estimated.
LEAST_INDICATOR_SD = 0.2
MOST_ELEMENTS = 50


def build(name: str) -> tuple[Callable[..., None], tuple[Tensor, ...]]:
    torch.set_default_dtype(torch.float64)
    return DISCRETE_EXAMPLES[name].model, DISCRETE_EXAMPLES[name].data()


@cache
def answer(name: str) -> Answer:
    return DISCRETE_EXAMPLES[name].answer()


def judged(name: str, draws: Arrays) -> tuple[Arrays, dict[str, tuple[np.ndarray, np.ndarray]]]:
    """The draws of the elements that count, and their exact means and standard deviations."""
    kept, moments = {}, {}
    for site, (mean, sd) in answer(name).items():
        x = draws[site].reshape(*draws[site].shape[:2], -1).astype(float)
        is_indicator = np.isin(x, (0, 1)).all()
        columns = np.flatnonzero(np.ravel(sd) > LEAST_INDICATOR_SD * is_indicator)[:MOST_ELEMENTS]
        kept[site], moments[site] = (
            x[..., columns],
            (np.ravel(mean)[columns], np.ravel(sd)[columns]),
        )
    return kept, moments
