"""Loops that stay loops when compiled."""
