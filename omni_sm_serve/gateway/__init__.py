"""Implements SageMaker's container contract as pure ASGI. It knows nothing of the engine's process or address."""
