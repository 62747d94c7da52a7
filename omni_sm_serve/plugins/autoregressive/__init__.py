"""Keeps autoregressive stages alive, and their streams smooth."""
