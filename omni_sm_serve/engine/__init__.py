"""Getting to the engine: its arguments, its process, and the relay. It knows nothing of SageMaker's contract."""
