"""Samplers that are not Markov chains."""
