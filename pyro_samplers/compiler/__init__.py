"""Pure torch functions to native code, through LLVM. It knows nothing of Pyro or MCMC.

``recorder`` notes a function's operators on a ``tape``; ``translate`` replays them, by the rules
in ``operators``, into ``nodes``; ``schedule`` orders those, and ``emit`` writes the IR.
"""

from .adjoint import Leaves
from .batch import call_each, call_stacked, signature
from .control import known, repeat, scan, scan_rows, when
from .forecast import Forecast
from .masks import in_batch
from .native import Native, Stopped, Stream, compile_function, run_compiled
from .precise import precisely
from .progress import reporting_to
from .pytrees import map_leaves
from .scans import differentiable_scan, differentiable_while, is_eager
from .sparse import multiply_sparse_triangular, solve_sparse_triangular
from .strong_zeros import StrongZeros
from .tape import CompilerFault, NotCompilable
from .threads import spare_threads
from .ties import as_if_precise, continuous, resolution, ties_ignored

__all__ = [
    "CompilerFault",
    "Forecast",
    "Leaves",
    "Native",
    "NotCompilable",
    "Stopped",
    "Stream",
    "StrongZeros",
    "as_if_precise",
    "call_each",
    "call_stacked",
    "compile_function",
    "continuous",
    "differentiable_scan",
    "differentiable_while",
    "in_batch",
    "is_eager",
    "known",
    "map_leaves",
    "multiply_sparse_triangular",
    "precisely",
    "repeat",
    "reporting_to",
    "resolution",
    "run_compiled",
    "scan",
    "scan_rows",
    "signature",
    "solve_sparse_triangular",
    "spare_threads",
    "ties_ignored",
    "when",
]
