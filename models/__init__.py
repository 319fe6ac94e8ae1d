"""Example models, each with its data and its known answer.

Every module has the same three functions::

    mcmc.run(*example.data())   # the arguments of example.model, in torch's default dtype
    example.answer()            # latent site -> exact posterior mean and standard deviation
"""

from types import ModuleType

from models import (
    autoregression,
    banana,
    eight_schools,
    funnel,
    hierarchical,
    linear_regression,
    logistic_regression,
    mixture,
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
