"""Examines a model once, before sampling, and says what is wrong with it."""
