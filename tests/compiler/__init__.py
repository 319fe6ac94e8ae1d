"""The compiler, held to torch."""
