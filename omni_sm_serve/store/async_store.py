"""Calls the store from the event loop, in dedicated threads and with a deadline."""

import asyncio
import contextlib
import copy
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import Any, TypeVar

from omni_sm_serve import store
from omni_sm_serve.concurrency import gather_or_cancel, on_store
from omni_sm_serve.errors import BadGatewayError, BucketRefusalError, DeadlineError
from omni_sm_serve.logs import log
from omni_sm_serve.protocol import limits
from omni_sm_serve.store import records
from omni_sm_serve.store.base import ChangedError, Item, StoredKey
from omni_sm_serve.store.bucket import Bucket

T = TypeVar("T")

_FIRST_LINE_BYTES = 16 * limits.KIB
# Listings get half of the threads, so that a long one does not delay other requests.
_READS_FOR_LISTS = limits.S3_TRANSFERS // 2
RETRY_SECONDS = 1.0
RETRY_FOR_SECONDS = 600.0


class AsyncStore:
    def __init__(self, location: str, largest_media: int) -> None:
        self._store = store.open_store(location)
        self._media_seconds = limits.s3_seconds(largest_media)
        self._for_lists = asyncio.Semaphore(_READS_FOR_LISTS)
        self._in_thread: Callable[..., Awaitable[Any]] = on_store
        self._tenant: str | None = None
        self.is_checked = False

    def of_tenant(self, tenant: str | None) -> "AsyncStore":
        """Returns the same store, in which the keys of voices, jobs, videos and links stand for the tenant's own."""
        other = copy.copy(self)
        other._tenant = tenant
        return other

    def in_threads(self, run: Callable[..., Awaitable[Any]]) -> "AsyncStore":
        """Returns the same store, with its calls made in another pool of threads."""
        other = copy.copy(self)
        other._in_thread = run
        return other

    async def check(self) -> None:
        if not self.is_checked:
            await on_store(store.check, self._store)
        self.is_checked = True

    async def read(self, key: str) -> Item | None:
        return await self._call(self._media_seconds, self._store.read, key)

    async def read_part(self, key: str, start: int, most: int) -> Item | None:
        return await self._call(limits.STORE_SECONDS, self._store.read, key, most, start)

    async def read_record(self, key: str, kind: type[records.R]) -> tuple[records.R, str] | None:
        """Returns the record and its version, without downloading the media that follows it."""
        item = await self._start_of(key)
        if item and b"\n" not in item.data:
            item = await self.read(key)
        return (records.unpack(key, item.data, kind)[0], item.version) if item else None

    async def read_each(self, keys: Iterable[str], read: Callable[[str], Awaitable[T | None]]) -> list[T]:
        """Reads the keys concurrently, and leaves out those that were deleted or are unreadable."""

        async def read_one(key: str) -> T | None:
            async with self._for_lists:
                try:
                    return await read(key)
                except records.UnreadableError as error:
                    log.warning("%s", error)
                    return None

        return [found for found in await gather_or_cancel(map(read_one, keys)) if found is not None]

    async def write(self, key: str, data: bytes, replacing: str | None) -> str:
        seconds = limits.STORE_SECONDS if len(data) < limits.MIB else self._media_seconds
        return await self._call(seconds, self._store.write, key, data, replacing)

    async def replace(self, key: str, data: bytes) -> list[bytes]:
        """Overwrites the object, and returns the first bytes of each version that it found there.

        Each attempt is a conditional write. So the later of two writers wins, and a write that timed out cannot
        overwrite a newer one.
        """
        found = []
        async with self._within(self._media_seconds):
            while True:
                if item := await self._start_of(key):
                    found.append(item.data)
                with contextlib.suppress(ChangedError):
                    await self.write(key, data, item.version if item else None)
                    return found

    async def remove(self, key: str) -> bool:
        """Deletes the object at whatever version it has, and returns whether it existed."""
        was_there = False
        async with self._within(self._media_seconds):
            while item := await self._start_of(key):
                was_there = True
                with contextlib.suppress(ChangedError):
                    await self.delete(key, item.version)
                    break
        return was_there

    async def delete(self, key: str, version: str) -> None:
        await self._call(limits.STORE_SECONDS, self._store.delete, key, version)

    async def entries(self, folder: str, after: str = "", limit: int | None = None) -> list[StoredKey]:
        own = records.of_tenant(folder, self._tenant)
        after = records.of_tenant(after, self._tenant)
        found = await self._call(limits.STORE_SECONDS, self._store.entries, folder, after, limit)
        return [entry._replace(key=folder + entry.key.removeprefix(own)) for entry in found]

    async def link_to(self, key: str, content_type: str) -> str:
        assert isinstance(self._store, Bucket)
        return await self._call(limits.STORE_SECONDS, self._store.link_to, key, content_type, limits.LINK_SECONDS)

    async def _start_of(self, key: str) -> Item | None:
        return await self._call(limits.STORE_SECONDS, self._store.read, key, _FIRST_LINE_BYTES)

    async def _call(self, seconds: float, function: Callable[..., T], key: str, *arguments: Any) -> T:
        async with self._within(seconds):
            result: T = await self._in_thread(function, records.of_tenant(key, self._tenant), *arguments)
            return result

    @contextlib.asynccontextmanager
    async def _within(self, seconds: float) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(seconds):
                yield
        except TimeoutError:
            raise DeadlineError(f"The store (OMNI_SM_STORE) did not answer within {seconds:g} s. Retry.") from None


async def with_retries(attempt: Callable[[], Awaitable[T]]) -> T:
    """Retries `attempt` through an outage of the store or a bucket. It is for work that no caller waits for."""
    deadline = time.monotonic() + RETRY_FOR_SECONDS
    while True:
        try:
            return await attempt()
        except (BadGatewayError, DeadlineError) as error:
            if isinstance(error, BucketRefusalError) or time.monotonic() > deadline:
                raise
        await asyncio.sleep(RETRY_SECONDS)
