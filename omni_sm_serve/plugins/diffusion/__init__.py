"""Adds cancellation, progress and stall detection to diffusion stages."""
