"""Finds the input media in a request, fetches it, and converts it to what the engine expects."""
