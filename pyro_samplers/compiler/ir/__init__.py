"""The expression graph that a tape is lowered to, its rewrites, and its order."""
