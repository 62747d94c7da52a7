"""Implements the `serve` command, which runs the engine as a child process with the gateway in front of it."""
