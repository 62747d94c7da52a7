"""WebSocket connections: the allowlist, and the checks on each message."""
