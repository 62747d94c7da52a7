"""Divides the engine's time among the work that is in it, so that the shares add up to the time that it was busy."""

import itertools
import time
from collections.abc import Callable, Hashable

from omni_sm_serve.engine_info import EngineFacts
from omni_sm_serve.gateway.usage.counts import Usage


class EngineClock:
    def __init__(self, facts: EngineFacts, now: Callable[[], float] = time.monotonic) -> None:
        self._facts = facts
        self._now = now
        self._settled_at = 0.0
        # The usage and the batch key of each piece of work, in the order in which the engine got them.
        self._inside: dict[object, tuple[Usage, Hashable]] = {}

    def start(self, usage: Usage, batch_key: Hashable = None) -> Callable[[], None]:
        """Counts the work's share until the returned function is called. Calling that again does nothing."""
        self._settle()
        self._inside[work := object()] = usage, batch_key

        def stop() -> None:
            if work in self._inside:
                self._settle()
                del self._inside[work]

        return stop

    def _settle(self) -> None:
        began, self._settled_at = self._settled_at, self._now()
        running = self._running()
        for usage in running:
            usage.add_time((self._settled_at - began) / len(running))

    def _running(self) -> list[Usage]:
        """Returns the work that runs now. A diffusion engine runs its oldest batch, and the rest only waits in it."""
        profile = self._facts.profile
        if profile.kind != "diffusion":
            return [usage for usage, _ in self._inside.values()]
        runs = ([usage for usage, _ in run] for _, run in itertools.groupby(self._inside.values(), lambda it: it[1]))
        batches = (run[at : at + profile.batch_size] for run in runs for at in range(0, len(run), profile.batch_size))
        return [usage for batch in itertools.islice(batches, profile.replicas) for usage in batch]
