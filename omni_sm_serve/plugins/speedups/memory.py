"""Keeps a pipeline from emptying PyTorch's cache of GPU memory in each render.

Every tensor after that waits for the driver, and PyTorch empties the cache by itself when memory runs short.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from vllm_omni.platforms import current_omni_platform

from omni_sm_serve.plugins.speedups import renders


def keep_cache(worker: Any) -> None:
    renders.around(worker.model_runner.pipeline, _without_emptying)


@contextlib.contextmanager
def _without_emptying(_: object) -> Iterator[None]:
    current_omni_platform.empty_cache = lambda: None  # which hides the method of its class
    try:
        yield
    finally:
        del current_omni_platform.empty_cache
