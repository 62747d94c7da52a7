"""Speeds up diffusion models with CUDA graphs, and with less work on the host."""
