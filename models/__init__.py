"""Example models, each with its data and its known answer.

Every module has the same three functions::

    mcmc.run(*example.data())   # the arguments of example.model, in torch's default dtype
    example.answer()            # latent site -> exact posterior mean and standard deviation
"""

from types import ModuleType

from models import (
    assignments,
    autoregression,
    banana,
    capture_recapture,
    change_point,
    eight_schools,
    funnel,
    hierarchical,
    ising,
    linear_regression,
    logistic_regression,
    mixture,
    spike_and_slab,
)

EXAMPLES: dict[str, ModuleType] = {
    "eight_schools": eight_schools,
    "linear_regression": linear_regression,
    "logistic_regression": logistic_regression,
    "hierarchical": hierarchical,
    "autoregression": autoregression,
    "mixture": mixture,
    "banana": banana,
    "funnel": funnel,
}

DISCRETE_EXAMPLES: dict[str, ModuleType] = {
    "assignments": assignments,
    "change_point": change_point,
    "capture_recapture": capture_recapture,
    "spike_and_slab": spike_and_slab,
    "ising": ising,
}
