"""What replaces parts of torch and Pyro while a model runs."""
