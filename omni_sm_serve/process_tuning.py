"""For the processes that are ours alone. The engine's own process is left as it is."""

import contextlib
import gc
import resource


def tune_process() -> None:
    # With hundreds of requests in flight, the default has the collector walk their live objects again and again.
    # So it runs seldom, but then on all generations: the cycles of closed connections would pile up in the oldest.
    gc.freeze()
    gc.set_threshold(20_000, 0, 0)
    # A relayed request takes two descriptors, and the soft limit is often 1,024.
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
