"""The logistic regression on which SGLD is timed, for us and for BlackJAX alike."""

import numpy as np

BATCH_SIZES = (100, 1000)


def logistic_data(rows: int, columns: int = 10) -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(0)
    x = random.standard_normal((rows, columns))
    logits = x @ random.normal(0, 0.5, columns)
    return x, (random.logistic(size=rows) < logits).astype(np.float64)


def rows_of(case: str) -> int:
    """From a name such as ``logistic_1e6``."""
    return int(float(case.rpartition("_")[2]))
