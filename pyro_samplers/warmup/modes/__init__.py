"""The one search for modes, ``search.find_modes``, after Pathfinder (arXiv:2108.03782)."""
