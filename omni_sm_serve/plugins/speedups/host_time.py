"""Gives the start of a render the CPU before the previous render's reply, so that the GPU does not sit idle."""

import functools
import threading
from typing import Any

_LONGEST_WAIT_SECONDS = 0.25
_host_is_free = threading.Event()
_host_is_free.set()


def let_the_next_render_start() -> None:
    """Waits until the GPU has a step to run. Writing a reply holds the GIL for 50 ms, which then costs nothing."""
    _host_is_free.wait(_LONGEST_WAIT_SECONDS)


def claim_until_first_step(pipeline: Any) -> None:
    """Makes `let_the_next_render_start` wait from the start of each render until its first step is launched."""
    render = pipeline.forward

    @functools.wraps(render)
    def claiming(*arguments: Any, **options: Any) -> Any:
        _host_is_free.clear()
        try:
            return render(*arguments, **options)
        finally:
            _host_is_free.set()

    pipeline.forward = claiming
    pipeline.transformer.register_forward_hook(lambda *_: _host_is_free.set())
