"""Lets a speed-up act around each render, and tells it whether adapters can change what it has kept."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any


def around(pipeline: Any, context: Callable[[Any], AbstractContextManager[object]]) -> None:
    """Runs each render inside `context(batch)`."""
    render = pipeline.forward

    @functools.wraps(render)
    def wrapped(batch: Any, *arguments: Any, **options: Any) -> Any:
        with context(batch):
            return render(batch, *arguments, **options)

    pipeline.forward = wrapped


def has_lora_layers(worker: Any) -> bool:
    """Returns whether the engine's manager has put its own layers into the model, as it does for a first adapter."""
    return bool(getattr(worker.lora_manager, "_lora_modules", None))
