"""Supports, and the bijections from unconstrained space onto them."""
