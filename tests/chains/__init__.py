"""A target on a back end, and the check of native code."""
