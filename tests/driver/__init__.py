"""The driver: what it keeps, stores and hands out."""
