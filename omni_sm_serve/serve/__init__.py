"""The `serve` command: it runs the engine as a child process, with the gateway in front of it."""
