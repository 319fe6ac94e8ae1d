"""Generative models on toy data, each sampled by our kernels and with a truth to check against.

The networks are tiny, so that each ``train()`` takes seconds. docs/generative.md lists them.
"""
