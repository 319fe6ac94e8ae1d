"""Comparing, warning, resuming, scaling out, and the examples that teach them."""
