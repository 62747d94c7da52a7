"""Fetches the adapters of OMNI_SM_ADAPTERS to the disk at their first use, and keeps the latest within a cap.

Each version gets a folder that is never changed, so no request can meet a mixture of two.
"""

import asyncio
import contextlib
import secrets
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from omni_sm_serve.adapters.inspection import Adapter
from omni_sm_serve.adapters.library import Library, Version
from omni_sm_serve.adapters.library_files import FileChangedError
from omni_sm_serve.concurrency import on_adapter_fetches, on_disk
from omni_sm_serve.errors import BadRequestError, QueueFullError, quoted
from omni_sm_serve.gateway.lora.versions import Versions, Wanted, being_replaced
from omni_sm_serve.gateway.queue.in_flight import InFlight, Work
from omni_sm_serve.logs import log
from omni_sm_serve.protocol import limits

# Checks the files at a path, given the adapter's name, that path and where they came from.
Inspect = Callable[[str, str, str], Adapter]

_ATTEMPTS = 3


@dataclass(eq=False)
class _Copy:
    folder: Path
    # The bytes that count against the cap.
    size: int = 0
    # Its result is the adapter, or why its files are refused. A refusal is kept, so that they are not fetched again.
    fetching: asyncio.Task[Adapter | str] = field(init=False)
    holders: set[Work] = field(default_factory=set)


class AdapterCache:
    def __init__(self, library: Library, folder: Path, cap: int, inspect: Inspect, in_flight: InFlight) -> None:
        self.library = library
        self._versions = Versions(library, in_flight)
        self._folder, self._cap, self._inspect, self._in_flight = folder, cap, inspect, in_flight
        # The least recently used is first.
        self._copies: dict[Version, _Copy] = {}
        self._used = 0
        self._making_room = asyncio.Lock()
        self._released = asyncio.Event()

    async def get(self, wanted: Wanted, work: Work | None) -> Adapter | None:
        """Returns the adapter, if there is one of that name. Its files stay on the disk until `work` ends."""
        for _ in range(_ATTEMPTS):
            if (version := await self._versions.current(wanted)) is None:
                return None
            copy = self._copies.pop(version) if version in self._copies else self._start_fetch(wanted.name, version)
            self._copies[version] = copy
            if work:
                self._hold(copy, work)
            with contextlib.suppress(FileChangedError):
                if isinstance(outcome := await asyncio.shield(copy.fetching), str):
                    raise BadRequestError(outcome, param="lora")
                return outcome
            self._versions.forget(wanted)
        raise being_replaced(wanted)

    def hold(self, adapter: Adapter, work: Work) -> None:
        """Keeps an adapter's files until `work` ends too, for a job that outlives its request."""
        folders = {Path(part.path).parent for part in adapter.parts}
        for copy in self._copies.values():
            if copy.folder in folders:
                self._hold(copy, work)

    def _hold(self, copy: _Copy, work: Work) -> None:
        def release() -> None:
            copy.holders.remove(work)
            self._released.set()

        if work not in copy.holders:
            copy.holders.add(work)
            work.at_end.append(release)

    def _start_fetch(self, name: str, version: Version) -> _Copy:
        if version.size > self._cap:
            raise BadRequestError(
                f"The adapter {quoted(name)} has {version.size:,} bytes, more than OMNI_SM_ADAPTER_CACHE_GB.",
                param="lora",
            )
        copy = _Copy(self._folder / secrets.token_hex(8))
        copy.fetching = self._in_flight.detach(self._fetch(name, version, copy))
        copy.fetching.add_done_callback(lambda _: self._released.set())
        return copy

    async def _fetch(self, name: str, version: Version, copy: _Copy) -> Adapter | str:
        try:
            await self._reserve(copy, version.size)
            began = time.monotonic()
            path = await on_adapter_fetches(self.library.copy, version, copy.folder)
            adapter = await on_adapter_fetches(self._inspect, name, str(path), version.origin)
        except BadRequestError as refusal:
            await self._free(copy)
            return str(refusal)
        except BaseException:
            del self._copies[version]
            await self._free(copy)
            raise
        log.info("Fetched %s, version %s, in %.2f s.", version.origin, version.id, time.monotonic() - began)
        return replace(adapter, version=version.id)

    async def _reserve(self, copy: _Copy, size: int) -> None:
        """Evicts idle adapters until the new one fits. If all are in use, fetches wait for room in their order."""
        try:
            async with asyncio.timeout(limits.ADAPTER_ROOM_SECONDS), self._making_room:
                while self._used + size > self._cap:
                    self._released.clear()
                    idle = (key for key, own in self._copies.items() if own.fetching.done() and not own.holders)
                    if version := next(idle, None):
                        await self._free(self._copies.pop(version))
                    else:
                        await self._released.wait()
                copy.size, self._used = size, self._used + size
        except TimeoutError:
            raise QueueFullError(
                "The adapters of waiting requests fill the cache. Retry, or raise OMNI_SM_ADAPTER_CACHE_GB."
            ) from None

    async def _free(self, copy: _Copy) -> None:
        try:
            await on_disk(shutil.rmtree, copy.folder, ignore_errors=True)
        finally:
            self._used, copy.size = self._used - copy.size, 0
