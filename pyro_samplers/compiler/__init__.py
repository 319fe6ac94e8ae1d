"""Pure torch functions to native code, through LLVM. It knows nothing of Pyro or MCMC.

``trace`` notes a function's operators on a tape. ``ir`` replays them, by the rules in
``operators``, into an ordered graph. ``codegen`` writes that as LLVM IR, and ``runtime`` compiles
and runs it.
"""

from .batch import call_each, call_stacked, signature
from .callback import PYTHON_LOCK, TORCH_WORK, WholeFunction, timed_by
from .control.adjoint import Leaves
from .control.loops import known, repeat, scan, scan_rows, when
from .control.masks import in_batch
from .control.scans import differentiable_scan, differentiable_while, is_eager
from .guards import Guarded, compile_guarded
from .native import Native, Stopped, Stream, compile_function, require_native_code, run_compiled
from .progress import reporting_to
from .pytrees import map_leaves
from .runtime.threads import spare_threads
from .sparse import UnitTriangular
from .trace.precise import precisely
from .trace.recorder import mark_cold
from .trace.strong_zeros import StrongZeros
from .trace.tape import CompilerFault, NotCompilable
from .trace.ties import as_if_precise, continuous, resolution, ties_ignored

__all__ = [
    "PYTHON_LOCK",
    "TORCH_WORK",
    "CompilerFault",
    "Guarded",
    "Leaves",
    "Native",
    "NotCompilable",
    "Stopped",
    "Stream",
    "StrongZeros",
    "UnitTriangular",
    "WholeFunction",
    "as_if_precise",
    "call_each",
    "call_stacked",
    "compile_function",
    "compile_guarded",
    "continuous",
    "differentiable_scan",
    "differentiable_while",
    "in_batch",
    "is_eager",
    "known",
    "map_leaves",
    "mark_cold",
    "precisely",
    "repeat",
    "reporting_to",
    "require_native_code",
    "resolution",
    "run_compiled",
    "scan",
    "scan_rows",
    "signature",
    "spare_threads",
    "ties_ignored",
    "timed_by",
    "when",
]
