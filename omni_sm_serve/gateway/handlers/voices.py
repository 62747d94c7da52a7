"""Handles the voice routes when OMNI_SM_STORE is set, and always for a tenant."""

import secrets
import time

from omni_sm_serve.errors import BadRequestError
from omni_sm_serve.gateway import forward
from omni_sm_serve.gateway.core import Core
from omni_sm_serve.gateway.exchange import Exchange
from omni_sm_serve.gateway.request.voice_fields import speaking_voices
from omni_sm_serve.gateway.voices import uploads
from omni_sm_serve.gateway.voices.engine_cache import EMBEDDING_TYPE
from omni_sm_serve.gateway.voices.stored_voices import Voices
from omni_sm_serve.protocol import limits, media
from omni_sm_serve.protocol.error_shape import CACHED_VOICE_SUFFIX
from omni_sm_serve.protocol.fields import rules_of
from omni_sm_serve.protocol.values import Fields, Upload
from omni_sm_serve.store.records import Voice

_LONGEST_PAGE = 1000


class StoredVoices:
    def __init__(self, voices: Voices) -> None:
        self._voices = voices

    async def upload(self, core: Core, exchange: Exchange) -> None:
        checked = await forward.read_and_check(core, exchange)
        overwrites = uploads.take_overwrite(checked)
        parts = await uploads.parts_of(checked, exchange.reservation.size)
        exchange.work.running = True
        voice = await self._voices.add(*_voice_in(parts), exchange.call.tenant, overwrites=overwrites)
        await exchange.responder.json(uploads.with_openai_fields({"success": True, "voice": _described(voice)}))

    async def page(self, core: Core, exchange: Exchange) -> None:
        await forward.accept_bodiless(core, exchange)
        tenant, after = exchange.call.tenant, exchange.call.parameter("after")
        in_engine = await self._voices.in_engine(tenant)
        voices, has_more = await self._voices.page(tenant, after, exchange.call.page_size(least=1, most=_LONGEST_PAGE))
        names, entries = {voice.name.lower() for voice in voices}, [_described(voice) for voice in voices]
        if not after:
            own = speaking_voices(in_engine.voices, core.facts.profile.abilities)
            names, entries = names.union(own), in_engine.uploaded_voices + entries
        last = voices[-1].name if voices else None
        await exchange.responder.json(
            {"voices": sorted(names), "uploaded_voices": entries, "has_more": has_more, "last_id": last}
        )

    async def delete(self, core: Core, exchange: Exchange) -> None:
        await forward.accept_bodiless(core, exchange)
        name = exchange.call.last_segment
        exchange.work.running = True
        await self._voices.delete(name, exchange.call.tenant)
        await exchange.responder.json({"success": True, "message": f"Voice '{name}' deleted successfully"})


def _voice_in(parts: dict[str, str | Upload]) -> tuple[Voice, bytes]:
    texts = {field: value.strip() for field, value in parts.items() if isinstance(value, str) and value.strip()}
    for field in ("name", "consent"):
        if field not in texts:
            raise BadRequestError(f"A voice needs {field}, as text.", param=field)
    _check_name(texts["name"])
    file, embedding = parts.get("audio_sample"), texts.get("speaker_embedding")
    if isinstance(file, Upload) == bool(embedding):
        raise BadRequestError("A voice needs either audio_sample or speaker_embedding.", param="audio_sample")
    sample = file.read() if isinstance(file, Upload) else str(embedding).encode()
    voice = Voice(
        revision=secrets.token_hex(12),
        name=texts["name"],
        consent=texts["consent"],
        created_at=int(time.time()),
        mime_type=EMBEDDING_TYPE if embedding else media.sniff_type(sample) or "audio/wav",
        file_size=len(sample),
        ref_text=texts.get("ref_text"),
        speaker_description=texts.get("speaker_description"),
    )
    return voice, sample


def _check_name(name: str) -> None:
    is_path = name in (".", "..") or not set(name).isdisjoint("/\\")
    if (
        is_path
        or len(name) > limits.VOICE_NAME_CHARS
        or not name.isprintable()
        or CACHED_VOICE_SUFFIX.search(name.lower())
    ):
        raise BadRequestError(
            f"A voice's name has at most {limits.VOICE_NAME_CHARS} printable characters, with no slash, and no ~ "
            "before 24 hex digits.",
            param="name",
        )


def _described(voice: Voice) -> Fields:
    """Returns a voice as the engine lists one. A text from before the limits is cut, but not in the store."""
    texts = {"consent": voice.consent, "ref_text": voice.ref_text, "speaker_description": voice.speaker_description}
    return {
        "name": voice.name,
        "created_at": voice.created_at,
        "file_size": voice.file_size,
        "mime_type": voice.mime_type,
        "embedding_source": "direct" if voice.mime_type == EMBEDDING_TYPE else "audio",
        "embedding_dim": voice.embedding_dim,
    } | {field: text[: rules_of(field).max_chars] for field, text in texts.items() if text}
