"""SageMaker's runtime API in front of any container. docs/local-sagemaker.md says what is known and what is guessed."""
