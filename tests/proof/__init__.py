"""Proof that the exact samplers are right. ``make calibrate`` runs it at length."""
