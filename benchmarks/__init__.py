"""Benchmarks against nutpie, NumPyro, BlackJAX and Pyro; see ``python -m benchmarks --help``."""
