"""The chains of a run on the torch back end, moved as one batch by ``torch.vmap``.

They share what warm-up learns of the geometry. Each keeps its own start, noise and history.
"""
