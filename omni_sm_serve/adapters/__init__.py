"""Adapters on disk. No HTTP, and no torch."""
