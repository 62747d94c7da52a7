"""Caches stored voices in the engine, by uploading each when it is needed.

Each upload gets a name that is never used again. So none of the engine's own caches can hold an older voice under it,
and a request that has begun keeps its voice while that is replaced.
"""

import secrets
from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from omni_sm_serve.gateway.queue.in_flight import InFlight
from omni_sm_serve.gateway.request.call import Call, EngineRequest
from omni_sm_serve.gateway.upstream.client import EngineClient, body_or_raise
from omni_sm_serve.protocol import media
from omni_sm_serve.protocol.error_shape import CACHED_VOICE_SUFFIX
from omni_sm_serve.protocol.multipart import Part, write_multipart
from omni_sm_serve.protocol.routes import VOICES
from omni_sm_serve.protocol.values import Fields, Upload
from omni_sm_serve.store.records import Voice

EMBEDDING_TYPE = "application/json"
# The engine keeps the sample of each in memory.
MAX_CACHED_VOICES = 256

Releases = list[Callable[[], None]]


@dataclass(eq=False)
class CachedVoice:
    name: str
    revision: str
    # When it was last known to match the store, by `time.monotonic`.
    verified_at: float = 0.0
    users: int = 0
    retired: bool = False


class EngineVoiceCache:
    def __init__(self, engine: EngineClient, in_flight: InFlight) -> None:
        self._engine = engine
        self._in_flight = in_flight
        # By store key, with the least recently used first.
        self._current: dict[str, CachedVoice] = {}

    def get(self, key: str) -> CachedVoice | None:
        return self._current.get(key)

    async def upload(self, voice: Voice, sample: bytes) -> tuple[CachedVoice, Fields]:
        """Uploads the voice under a new name, and returns it with the engine's description.

        The caller must then call `adopt` or `retire`.
        """
        cached = CachedVoice(unused_name(voice.name), voice.revision)
        content_type, body = write_multipart(_form(cached.name, voice, sample))
        try:
            reply = await self._engine.send(EngineRequest(Call(VOICES.path), body, {b"content-type": content_type}))
        except BaseException:
            self.retire(cached)
            raise
        return cached, msgspec.json.decode(body_or_raise(reply)).get("voice", {})

    def adopt(self, key: str, cached: CachedVoice) -> None:
        """Makes this the current voice for the key, and evicts the least recently used if the cache is full."""
        self.drop(key)
        self._current[key] = cached
        if len(self._current) > MAX_CACHED_VOICES:
            self.drop(next(iter(self._current)))

    def drop(self, key: str) -> None:
        if cached := self._current.pop(key, None):
            self.retire(cached)

    def hold(self, key: str, releases: Releases) -> str:
        """Returns the voice's name in the engine, and keeps it there until the callback added to `releases` runs."""
        cached = self._current[key] = self._current.pop(key)
        cached.users += 1

        def release() -> None:
            cached.users -= 1
            if cached.retired:
                self.retire(cached)

        releases.append(release)
        return cached.name

    def retire(self, cached: CachedVoice) -> None:
        """Deletes the voice from the engine as soon as no request holds it."""
        cached.retired = True
        if not cached.users:
            self._in_flight.detach(self._engine.delete(f"{VOICES.path}/{cached.name}"))

    def reset(self, in_engine: list[str]) -> None:
        """Empties the cache, as a restarted engine may have lost its voices or kept those of an earlier gateway."""
        self._current.clear()
        for name in filter(CACHED_VOICE_SUFFIX.search, in_engine):
            self.retire(CachedVoice(name, ""))


def unused_name(name: str) -> str:
    """Returns a name that the engine has never had and that no caller can guess. Errors show it without its suffix."""
    return f"{name[:64]}~{secrets.token_hex(12)}"


def _form(name: str, voice: Voice, sample: bytes) -> list[Part]:
    parts: list[Part] = [("name", name), ("consent", voice.consent[:32])]  # both go into a file's name
    if voice.mime_type == EMBEDDING_TYPE:
        return [*parts, ("speaker_embedding", sample.decode())]
    texts = {"ref_text": voice.ref_text, "speaker_description": voice.speaker_description}
    file = Upload("sample" + media.suffix_for(voice.mime_type), voice.mime_type, [sample])
    return [*parts, *((field, text) for field, text in texts.items() if text), ("audio_sample", file)]
