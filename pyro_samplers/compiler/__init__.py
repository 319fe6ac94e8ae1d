"""Pure torch functions to native code, through LLVM. It knows nothing of Pyro or MCMC.

``recorder`` notes a function's operators on a ``tape``; ``translate`` replays them, by the rules
in ``operators``, into ``nodes``; ``schedule`` orders those, and ``emit`` writes the IR.
"""

from .batch import call_each, call_stacked, signature
from .control import known, repeat, scan, when
from .forecast import Forecast
from .masks import in_batch
from .native import Native, Stopped, Stream, compile_function, run_compiled
from .nests import map_leaves
from .tape import NotCompilable

__all__ = [
    "Forecast",
    "Native",
    "NotCompilable",
    "Stopped",
    "Stream",
    "call_each",
    "call_stacked",
    "compile_function",
    "in_batch",
    "known",
    "map_leaves",
    "repeat",
    "run_compiled",
    "scan",
    "signature",
    "when",
]
