"""Runs of other libraries. These modules are imported only in the peers' environment."""
