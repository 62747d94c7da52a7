"""Holds the plugins, which the engine loads through entry points. Each does nothing without its setting."""
