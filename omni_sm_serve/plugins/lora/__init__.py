"""Applies a diffusion model's adapters in the engine's place."""
