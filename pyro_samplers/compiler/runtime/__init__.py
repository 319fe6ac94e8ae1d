"""Makes, keeps and runs machine code."""
