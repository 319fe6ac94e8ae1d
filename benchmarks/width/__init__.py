"""Large models on seeded synthetic data, in Pyro and NumPyro."""
