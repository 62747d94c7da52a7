"""Calls the engine, and monitors its health."""
