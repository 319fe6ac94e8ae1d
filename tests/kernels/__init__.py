"""The kernels, their proposals and their drivers, as users meet them."""
