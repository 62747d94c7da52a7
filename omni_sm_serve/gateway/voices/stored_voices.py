"""Voices in the store, and how a request that names one gets the engine's copy of it."""

import asyncio
import contextlib
import secrets
import time
from typing import NamedTuple

import msgspec

from omni_sm_serve.errors import BadRequestError, EngineError, NotFoundError, quoted
from omni_sm_serve.gateway.queue.in_flight import InFlight
from omni_sm_serve.gateway.request.voice_fields import labels_in
from omni_sm_serve.gateway.upstream.client import EngineClient
from omni_sm_serve.gateway.voices.engine_cache import CachedVoice, EngineVoiceCache, Releases
from omni_sm_serve.protocol import limits
from omni_sm_serve.protocol.error_shape import COPY_MARK
from omni_sm_serve.protocol.routes import VOICES
from omni_sm_serve.protocol.values import Fields
from omni_sm_serve.store import records
from omni_sm_serve.store.async_store import AsyncStore, gather_or_cancel, with_retries
from omni_sm_serve.store.base import ChangedError
from omni_sm_serve.store.records import Voice, voice_key

_DELETED_SECONDS = 3600
_MOST_KEYS_AT_ONCE = 1001


class Listing(msgspec.Struct):
    """As the engine answers GET /v1/audio/voices."""

    voices: list[str] = []
    uploaded_voices: list[Fields] = []


class _Look(NamedTuple):
    began: float
    # Whether the voice was absent.
    task: asyncio.Task[bool]


class Voices:
    def __init__(self, store: AsyncStore, engine: EngineClient, in_flight: InFlight) -> None:
        self._store = store
        self._engine = engine
        self._in_flight = in_flight
        self._cache = EngineVoiceCache(engine, in_flight)
        self._looks: dict[str, _Look] = {}
        # The model's own voices cost no look, and work while the store is down.
        self._own_keys: set[str] = set()
        self.own = Listing()

    async def meet_engine(self) -> None:
        response = await self._engine.get(VOICES.path)
        listed = msgspec.json.decode(response.content, type=Listing) if response.is_success else Listing()
        self._looks.clear()
        self._cache.start_afresh(listed.voices)
        self.own = Listing(
            [name for name in listed.voices if not COPY_MARK.search(name)],
            [entry for entry in listed.uploaded_voices if not COPY_MARK.search(entry["name"])],
        )
        # A voice that was stored under another model keeps its name.
        keys = set(map(voice_key, self.own.voices))
        stored = await with_retries(lambda: self._store.read_each(keys, self._record))
        self._own_keys = keys - {voice_key(voice.name) for voice in stored}

    async def use_cached(self, fields: Fields, releases: Releases) -> None:
        """Replaces each stored voice's name by that of its copy in the engine. Other names are left to the engine."""
        labels = list(labels_in(fields))
        names = list({label.value for label in labels})
        copies = dict(zip(names, await gather_or_cancel(self.copy_of(name, releases) for name in names), strict=True))
        for label in labels:
            label.replace(copies.get(label.value) or label.value)

    async def copy_of(self, name: str, releases: Releases) -> str | None:
        """None for a name that is not in the store."""
        key, asked = voice_key(name), time.monotonic()
        if COPY_MARK.search(name.lower()):
            raise BadRequestError(f"Unknown voice {quoted(name)}.", param="voice")
        if key in self._own_keys or not name.strip():
            return None
        while not (copy := self._cache.get(key)) or copy.true_at < asked - limits.VOICE_FRESH_SECONDS:
            look = self._look(key)
            if await asyncio.shield(look.task) and look.began >= asked:  # it may have been uploaded since an older one
                return None
        if copy.true_at < asked - limits.VOICE_FRESH_SECONDS * 0.75:
            self._look(key)  # so that no request for a busy voice has to wait
        return self._cache.hold(key, releases)

    async def has(self, name: str) -> bool:
        releases: Releases = []
        copy = await self.copy_of(name, releases)
        for release in releases:
            release()
        return copy is not None

    async def add(self, voice: Voice, sample: bytes) -> Voice:
        """The engine has its say first, so that a refused upload replaces nothing."""
        key = self._key_to_change(voice.name)
        copy, described = await self._cache.make(voice, sample)
        try:
            voice.embedding_dim = described.get("embedding_dim")
            copy.true_at = time.monotonic()
            await self._store.replace(key, records.pack(voice, sample))
        except BaseException:
            self._cache.retire(copy)
            raise
        finally:
            self._forget(key)
        self._cache.adopt(key, copy)
        return voice

    async def delete(self, name: str) -> None:
        key = self._key_to_change(name)
        try:
            found = await self._store.replace(key, records.pack(_deleted()))
        finally:
            self._forget(key)
        if all(_is_deleted(key, data) for data in found):
            raise NotFoundError(f"Voice {quoted(name)} not found.")

    async def page(self, after: str | None, size: int) -> tuple[list[Voice], bool]:
        """In the order of their keys, and whether more follow."""
        voices: list[Voice] = []
        last, at_once = voice_key(after) if after else "", size + 1
        while True:
            keys = [entry.key for entry in await self._store.entries(records.VOICES, last, at_once)]
            voices += await self._store.read_each(keys, self._record)
            if len(keys) < at_once or len(voices) > size:
                return voices[:size], len(voices) > size
            last, at_once = keys[-1], min(4 * at_once, _MOST_KEYS_AT_ONCE)  # some were deleted, and more may be

    def _key_to_change(self, name: str) -> str:
        if (key := voice_key(name)) in self._own_keys:
            raise BadRequestError(f"{quoted(name)} is one of the model's own voices, and stays as it is.", param="name")
        return key

    def _forget(self, key: str) -> None:
        """A look that is under way may have seen what has just been replaced."""
        self._cache.drop(key)
        self._looks.pop(key, None)

    def _look(self, key: str) -> _Look:
        """Requests for one voice share a look at the store."""
        if key not in self._looks:
            began = time.monotonic()
            self._looks[key] = _Look(began, self._in_flight.detach(self._update_copy(key, began)))
        return self._looks[key]

    async def _update_copy(self, key: str, began: float) -> bool:
        def still_counts() -> bool:
            return key in self._looks and self._looks[key].began == began

        try:
            known = self._cache.get(key)
            if known and (stored := await self._record(key)) and stored.revision == known.revision:
                known.true_at = began
                return False
            copy = await self._fetch(key)
            if not still_counts():
                if copy:
                    self._cache.retire(copy)
                return False
            self._cache.drop(key)
            if copy:
                copy.true_at = began
                self._cache.adopt(key, copy)
            return copy is None
        finally:
            if still_counts():
                del self._looks[key]

    async def _fetch(self, key: str) -> CachedVoice | None:
        if (item := await self._store.read(key)) is None:
            return None
        voice, sample = records.unpack(key, item.data, Voice)
        if voice.deleted:
            return None
        if len(sample) != voice.file_size:
            raise records.damaged(key)
        try:
            return (await self._cache.make(voice, sample))[0]
        except EngineError as error:
            message = f"This model cannot use the stored voice {quoted(voice.name)}: {error}"
            raise EngineError(error.status, message, error.kind, "voice") from None

    async def _record(self, key: str) -> Voice | None:
        if (found := await self._store.read_record(key, Voice)) is None:
            return None
        voice, version = found
        if voice.deleted and voice.created_at < time.time() - _DELETED_SECONDS:
            with contextlib.suppress(ChangedError):
                await self._store.delete(key, version)
        return voice if not voice.deleted and voice_key(voice.name) == key else None


def _is_deleted(key: str, data: bytes) -> bool:
    try:
        return records.unpack(key, data, Voice)[0].deleted
    except records.UnreadableError:
        return False


def _deleted() -> Voice:
    now, revision = int(time.time()), secrets.token_hex(12)
    return Voice(deleted=True, revision=revision, created_at=now, name="", consent="", mime_type="", file_size=0)
