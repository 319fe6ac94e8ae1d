"""Energy-based and score models, and the generative examples."""
