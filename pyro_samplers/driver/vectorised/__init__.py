"""The chains of a run on the torch back end, moved as one batch by ``torch.vmap``.

Each keeps its own start, tuning and history. Only their calls into torch are merged.
"""
