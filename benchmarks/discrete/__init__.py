"""Models with discrete latents. Ours are the examples in ``models/``, which know the answers."""
