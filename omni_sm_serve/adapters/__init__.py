"""Finds, reads and validates LoRA adapters on disk. It uses no HTTP and no torch."""
