"""Calling an endpoint or a container."""
