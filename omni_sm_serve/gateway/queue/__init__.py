"""Decides which requests wait and which run, bounds their number and size, and interrupts work in flight."""
