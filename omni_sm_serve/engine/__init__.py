"""Starts the engine's process and relays requests to it. It knows nothing of SageMaker's contract."""
