"""The target layer: what a model means as a density."""
