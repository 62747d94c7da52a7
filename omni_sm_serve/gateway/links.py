"""Stores results for `response_format: "url"`, gives presigned links to them, and removes them once those expire."""

import asyncio
import random
import secrets
import time

from omni_sm_serve.concurrency import gather_or_cancel, offload
from omni_sm_serve.errors import RequestError
from omni_sm_serve.gateway.request.media.s3_objects import files_in
from omni_sm_serve.logs import log
from omni_sm_serve.protocol import limits, media
from omni_sm_serve.protocol.values import Fields
from omni_sm_serve.store import records
from omni_sm_serve.store.async_store import AsyncStore

SWEEP_SECONDS = 600.0


class Links:
    def __init__(self, store: AsyncStore) -> None:
        self._store = store

    async def publish(self, tenant: str | None, content_type: str, body: bytes) -> Fields:
        """Stores each file of a reply, and returns the reply with their links, in OpenAI's shape for images."""
        store, now = self._store.of_tenant(tenant), int(time.time())

        async def publish_one(kind: str, data: bytes) -> Fields:
            key = records.LINKS + secrets.token_hex(16) + media.suffix_for(kind.partition(";")[0])
            await store.replace(key, data)
            return {
                "url": await store.link_to(key, kind),
                "content_type": kind,
                "expires_at": now + limits.LINK_SECONDS,
            }

        files = await offload(len(body), files_in, content_type, body)
        return {"created": now, "data": await gather_or_cancel(publish_one(*file) for file in files)}

    async def run_upkeep(self) -> None:
        while True:
            await asyncio.sleep(random.uniform(0.5, 1.5) * SWEEP_SECONDS)
            try:
                await self._sweep()
            except RequestError as error:
                log.warning("The results of expired links could not be removed. %s", error)

    async def _sweep(self) -> None:
        before = time.time() - limits.LINK_SECONDS * 1.1  # a link is signed after its upload
        for folder in (records.LINKS, records.tenants_folder(records.LINKS)):
            expired = [entry.key for entry in await self._store.entries(folder) if entry.modified < before]
            await self._store.read_each(expired, self._store.remove)
