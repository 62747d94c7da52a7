"""Parses and validates a caller's request, and writes it for the engine. `pipeline` is the entry point."""
