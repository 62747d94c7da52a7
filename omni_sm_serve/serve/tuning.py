"""Tunes the garbage collector, the file limit and malloc in our own processes. The engine's is left as it is."""

import contextlib
import ctypes
import functools
import gc
import resource
import threading
import time

_TRIM_SECONDS = 5.0


@functools.cache
def tune_process() -> None:
    # With hundreds of requests in flight, the default has the collector walk their live objects again and again.
    # So it runs seldom, but then on all generations: the cycles of closed connections would pile up in the oldest.
    gc.freeze()
    gc.set_threshold(20_000, 0, 0)
    # A relayed request takes two descriptors, and the soft limit is often 1,024.
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    threading.Thread(target=_return_free_memory, name="omni-sm-trim", daemon=True).start()


def _return_free_memory() -> None:
    """Returns freed memory to the system. glibc would keep it after a flood of uploads, and the engine may need it.

    It collects first, as a process that has gone quiet would keep what the cycles of closed connections hold.
    """
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    while trim:
        time.sleep(_TRIM_SECONDS)
        gc.collect()
        trim(0)
