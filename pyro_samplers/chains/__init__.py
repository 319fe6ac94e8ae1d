"""A target on one back end, and the loops that run a transition on it."""
