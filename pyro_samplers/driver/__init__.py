"""Our ``MCMC``: several chains, on threads, in a batch or on an executor, until they suffice."""
