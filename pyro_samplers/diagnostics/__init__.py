"""What draws say of their own quality."""
