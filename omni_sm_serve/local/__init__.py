"""Emulates SageMaker's runtime API in front of any container.

docs/local-sagemaker.md says which behaviour is known and which is guessed.
"""
