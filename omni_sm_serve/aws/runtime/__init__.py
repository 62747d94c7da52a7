"""Calls a SageMaker endpoint or a container."""
