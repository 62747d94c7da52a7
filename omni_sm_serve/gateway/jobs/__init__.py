"""Video jobs, kept in the store so that any instance can answer for them."""
