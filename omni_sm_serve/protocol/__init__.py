"""Defines the routes, fields, formats and limits that callers and the gateway agree on. It has no state and no I/O."""
