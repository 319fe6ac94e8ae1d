"""Tests of the mathematics of each sampler."""
