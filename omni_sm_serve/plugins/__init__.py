"""Holds the code that runs inside the engine. `patching` lists each feature, and installs it if its setting is on."""
