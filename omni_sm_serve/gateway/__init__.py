"""SageMaker's contract as pure ASGI. It knows no process and no engine socket."""
