"""Twelve posteriors of the kind that people wait for, each written once for Pyro and NumPyro.

They follow the parameterisation and site names of their Stan programs in posteriordb.
"""
