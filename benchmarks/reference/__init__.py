"""Ten posteriors from posteriordb in Pyro, NumPyro and PyMC.

The models, data and Stan's reference draws are those of https://github.com/stan-dev/posteriordb at
commit 28f8d3d. Its files have their own licence and are not part of this project.
"""
