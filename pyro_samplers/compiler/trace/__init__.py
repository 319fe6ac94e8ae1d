"""Recording: runs a torch function, and notes its operators on a tape."""
