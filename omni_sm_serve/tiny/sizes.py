"""Defines how a tiny checkpoint gives the CPU plugin those of its sizes for which the engine reads no config."""

from typing import Any

# A diffusion model has them in this file, and an autoregressive one under this key of its config.json.
TINY_SIZES_FILE = "tiny_sizes.json"
TINY_SIZES_KEY = "tiny_sizes"


def overlay(settings: dict[str, Any], sizes: dict[str, Any]) -> None:
    """Writes a tiny checkpoint's sizes into the engine's nested settings, and leaves their other entries."""
    for name, value in sizes.items():
        if isinstance(value, dict):
            overlay(settings[name], value)
        else:
            settings[name] = value
