"""A run on disk. Every later release must open these files, so names in them keep their meaning."""

from .draws import results
from .file import CheckpointError
from .whole import Checkpoint

__all__ = ["Checkpoint", "CheckpointError", "results"]
