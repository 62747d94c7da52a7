"""Adds, lists and deletes the voices in the store, and caches one in the engine when a request names it."""

import asyncio
import contextlib
import secrets
import time
from typing import NamedTuple

import msgspec

from omni_sm_serve.errors import BadRequestError, EngineError, NotFoundError, quoted
from omni_sm_serve.gateway.queue.in_flight import InFlight
from omni_sm_serve.gateway.upstream.client import EngineClient
from omni_sm_serve.gateway.voices import uploads
from omni_sm_serve.gateway.voices.engine_cache import CachedVoice, EngineVoiceCache, Releases, unused_name
from omni_sm_serve.protocol import limits
from omni_sm_serve.protocol.error_shape import CACHED_VOICE_SUFFIX
from omni_sm_serve.protocol.routes import VOICES
from omni_sm_serve.protocol.values import Fields
from omni_sm_serve.store import records
from omni_sm_serve.store.async_store import AsyncStore, with_retries
from omni_sm_serve.store.base import ChangedError
from omni_sm_serve.store.records import Voice, voice_key

_DELETED_SECONDS = 3600
_MOST_KEYS_AT_ONCE = 1001


class Listing(msgspec.Struct):
    """Describes the engine's reply to GET /v1/audio/voices."""

    voices: list[str] = []
    uploaded_voices: list[Fields] = []


class _Lookup(NamedTuple):
    began: float
    # Its result is whether the voice was absent.
    task: asyncio.Task[bool]


class Voices:
    def __init__(self, store: AsyncStore, engine: EngineClient, in_flight: InFlight) -> None:
        self._store = store
        self._engine = engine
        self._in_flight = in_flight
        self._cache = EngineVoiceCache(engine, in_flight)
        self._lookups: dict[str, _Lookup] = {}
        # The model's own voices need no lookup, and work while the store is down.
        self._own_keys: set[str] = set()
        self._own: Listing | None = None
        self._syncing = asyncio.Lock()

    def forget_engine(self) -> None:
        """Has the next call read the engine's voices again, as the engine has come up anew."""
        self._own = None

    async def in_engine(self, tenant: str | None) -> Listing:
        """Returns the voices that are not in the store. Those that were uploaded to the engine are no tenant's."""
        async with self._syncing:
            own = self._own = self._own or await self._sync_with_engine()
        if tenant is None:
            return own
        uploaded = {voice_key(entry["name"]) for entry in own.uploaded_voices}
        return Listing([name for name in own.voices if voice_key(name) not in uploaded])

    async def _sync_with_engine(self) -> Listing:
        """Resets the cache, and returns the engine's own voices."""
        response = await self._engine.get(VOICES.path)
        listed = msgspec.json.decode(response.content, type=Listing) if response.is_success else Listing()
        self._lookups.clear()
        self._cache.reset(listed.voices)
        own = without_cached(listed)
        # A voice that was stored under another model keeps its name.
        keys = set(map(voice_key, own.voices))
        stored = await with_retries(lambda: self._store.read_each(keys, self._record))
        self._own_keys = keys - {voice_key(voice.name) for voice in stored}
        return own

    async def use_cached(self, fields: Fields, tenant: str | None, releases: Releases) -> None:
        """Replaces a stored voice's name by its cached name in the engine. Any other name is left to the engine.

        A tenant's unknown name gets a suffix, so that it cannot match a voice that was uploaded to the engine.
        """
        if not isinstance(name := fields.get("voice"), str) or not name.strip():
            return
        if CACHED_VOICE_SUFFIX.search(name.lower()):
            raise BadRequestError(f"Unknown voice {quoted(name)}.", param="voice")
        if await self._is_engines(name, tenant):
            return
        if cached := await self._cached_name(voice_key(name, tenant), releases):
            fields["voice"] = cached
        elif tenant and name.strip().lower() != "default":
            fields["voice"] = unused_name(name)

    async def _is_engines(self, name: str, tenant: str | None) -> bool:
        key, listed = voice_key(name), await self.in_engine(tenant)
        return key in (map(voice_key, listed.voices) if tenant else self._own_keys)

    async def _cached_name(self, key: str, releases: Releases) -> str | None:
        """Returns the voice's name in the engine, caching it first if needed, or None if it is not in the store."""
        asked = time.monotonic()
        while not (cached := self._cache.get(key)) or cached.verified_at < asked - limits.VOICE_FRESH_SECONDS:
            lookup = self._start_lookup(key)
            # A lookup that began before this call does not prove absence: the voice may have been uploaded since.
            if await asyncio.shield(lookup.task) and lookup.began >= asked:
                return None
        if cached.verified_at < asked - limits.VOICE_FRESH_SECONDS * 0.75:
            self._start_lookup(key)  # so that no request for a busy voice has to wait
        return self._cache.hold(key, releases)

    async def add(self, voice: Voice, sample: bytes, tenant: str | None, *, overwrites: bool) -> Voice:
        """Stores the voice. The engine validates it first, so that a refused upload replaces nothing."""
        key = await self._key_to_change(voice.name, tenant)
        cached, described = await self._cache.upload(voice, sample)
        try:
            voice.embedding_dim = described.get("embedding_dim")
            cached.verified_at = time.monotonic()
            if overwrites:
                await self._store.replace(key, records.pack(voice, sample))
            elif (stored := await self._create(key, voice, sample)) is not voice:
                voice, cached.revision = stored, stored.revision
        except BaseException:
            self._cache.retire(cached)
            raise
        finally:
            self._forget(key)
        self._cache.adopt(key, cached)
        return voice

    async def _create(self, key: str, voice: Voice, sample: bytes) -> Voice:
        """Stores the voice if its name is free. Returns the stored one if that is the same, and raises if it is not."""
        while True:
            item = await self._store.read(key)
            if item and not _is_deleted(key, item.data):
                stored, stored_sample = records.unpack(key, item.data, Voice)
                if (_texts(stored), stored_sample) != (_texts(voice), sample):
                    raise uploads.name_is_taken(voice.name)
                return stored
            with contextlib.suppress(ChangedError):
                await self._store.write(key, records.pack(voice, sample), item.version if item else None)
                return voice

    async def delete(self, name: str, tenant: str | None) -> None:
        key, found = await self._key_to_change(name, tenant), []
        try:
            if (item := await self._store.read_part(key, 0, _TOMBSTONE_BYTES)) and not _is_deleted(key, item.data):
                found = await self._store.replace(key, records.pack(_deleted()))
        finally:
            self._forget(key)
        if all(_is_deleted(key, data) for data in found):
            raise NotFoundError(f"Voice {quoted(name)} not found.")

    async def page(self, tenant: str | None, after: str | None, size: int) -> tuple[list[Voice], bool]:
        """Returns up to `size` voices in the order of their keys, and whether more follow."""
        voices: list[Voice] = []
        last, at_once = voice_key(after, tenant) if after else "", size + 1
        while True:
            entries = await self._store.entries(records.of_tenant(records.VOICES, tenant), last, at_once)
            # All tombstones have one size, below any voice's, so only an expired one is read, which removes it.
            expired = [it.key for it in entries if it.size == _TOMBSTONE_BYTES and _has_expired(it.modified)]
            await self._store.read_each(expired[: size + 1], self._record)
            keys = [entry.key for entry in entries if entry.size != _TOMBSTONE_BYTES]
            while keys and (wanted := size + 1 - len(voices)):
                voices += await self._store.read_each(keys[:wanted], self._record)
                del keys[:wanted]
            if len(entries) < at_once or len(voices) > size:
                return voices[:size], len(voices) > size
            last, at_once = entries[-1].key, min(2 * at_once, _MOST_KEYS_AT_ONCE)

    async def _key_to_change(self, name: str, tenant: str | None) -> str:
        if await self._is_engines(name, tenant):
            raise BadRequestError(
                f"{quoted(name)} is one of the model's own voices, and cannot be changed.", param="name"
            )
        return voice_key(name, tenant)

    def _forget(self, key: str) -> None:
        """Drops the cached voice and any lookup under way, which may have read what has just been replaced."""
        self._cache.drop(key)
        self._lookups.pop(key, None)

    def _start_lookup(self, key: str) -> _Lookup:
        """Returns the lookup of this key in the store. Concurrent requests for one voice share it."""
        if key not in self._lookups:
            began = time.monotonic()
            self._lookups[key] = _Lookup(began, self._in_flight.detach(self._refresh(key, began)))
        return self._lookups[key]

    async def _refresh(self, key: str, began: float) -> bool:
        """Brings the cached voice in line with the store, and returns whether the store lacks it."""

        def is_current() -> bool:
            return key in self._lookups and self._lookups[key].began == began

        try:
            known = self._cache.get(key)
            if known and (stored := await self._record(key)) and stored.revision == known.revision:
                known.verified_at = began
                return False
            cached = await self._fetch(key)
            if not is_current():
                if cached:
                    self._cache.retire(cached)
                return False
            self._cache.drop(key)
            if cached:
                cached.verified_at = began
                self._cache.adopt(key, cached)
            return cached is None
        finally:
            if is_current():
                del self._lookups[key]

    async def _fetch(self, key: str) -> CachedVoice | None:
        if (item := await self._store.read(key)) is None:
            return None
        voice, sample = records.unpack(key, item.data, Voice)
        if voice.deleted:
            return None
        if len(sample) != voice.file_size:
            raise records.damaged(key)
        try:
            return (await self._cache.upload(voice, sample))[0]
        except EngineError as error:
            message = f"This model cannot use the stored voice {quoted(voice.name)}: {error}"
            raise EngineError(error.status, message, "voice") from None

    async def _record(self, key: str) -> Voice | None:
        if (found := await self._store.read_record(key, Voice)) is None:
            return None
        voice, version = found
        if voice.deleted and _has_expired(voice.created_at):
            with contextlib.suppress(ChangedError):
                await self._store.delete(key, version)
        return voice if not voice.deleted and key.endswith(voice_key(voice.name).removeprefix(records.VOICES)) else None


def without_cached(listed: Listing) -> Listing:
    """Returns the engine's list without its copies of stored voices, which may be a tenant's."""
    return Listing(
        [name for name in listed.voices if not CACHED_VOICE_SUFFIX.search(name)],
        [entry for entry in listed.uploaded_voices if not CACHED_VOICE_SUFFIX.search(entry["name"])],
    )


def _texts(voice: Voice) -> tuple[str | None, ...]:
    return voice.consent, voice.ref_text, voice.speaker_description


def _has_expired(deleted_at: float) -> bool:
    return deleted_at < time.time() - _DELETED_SECONDS


def _is_deleted(key: str, data: bytes) -> bool:
    try:
        return records.unpack(key, data, Voice)[0].deleted
    except records.UnreadableError:
        return False


def _deleted() -> Voice:
    now, revision = int(time.time()), secrets.token_hex(12)
    return Voice(deleted=True, revision=revision, created_at=now, name="", consent="", mime_type="", file_size=0)


_TOMBSTONE_BYTES = len(records.pack(_deleted()))
