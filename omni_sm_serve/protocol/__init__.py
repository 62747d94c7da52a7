"""What callers and the gateway agree on. No state, no I/O."""
