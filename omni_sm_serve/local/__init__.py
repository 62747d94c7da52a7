"""Running without AWS or a GPU."""
