"""From a caller's body to the engine's."""
