"""Discrete latents, which are sampled or summed out."""
