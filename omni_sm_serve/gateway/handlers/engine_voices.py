"""Handles the upload and the list of voices without a store or a tenant. The engine then keeps the voices."""

import asyncio

import msgspec

from omni_sm_serve.gateway import forward
from omni_sm_serve.gateway.core import Core
from omni_sm_serve.gateway.exchange import Exchange
from omni_sm_serve.gateway.request.voice_fields import speaking_voices
from omni_sm_serve.gateway.upstream.client import body_or_raise
from omni_sm_serve.gateway.voices import uploads
from omni_sm_serve.gateway.voices.stored_voices import Listing, without_cached
from omni_sm_serve.protocol.routes import VOICES
from omni_sm_serve.store.records import voice_key


class EngineVoices:
    def __init__(self) -> None:
        # The content of each voice that was uploaded through this gateway, by its key.
        self._digests: dict[str, bytes] = {}
        self._one_at_a_time = asyncio.Lock()

    async def upload(self, core: Core, exchange: Exchange) -> None:
        checked = await forward.read_and_check(core, exchange)
        overwrites = uploads.take_overwrite(checked)
        name, digest = await uploads.identify(checked, exchange.reservation.size)
        request = await core.pipeline.encode(checked, exchange.reservation.size)
        async with self._one_at_a_time:
            if not overwrites and self._digests.get(voice_key(name)) != digest and await _has(core, name):
                raise uploads.name_is_taken(name)
            reply = await forward.collect(core, exchange, request)
            self._digests[voice_key(name)] = digest
        await exchange.responder.json(uploads.with_openai_fields(msgspec.json.decode(reply)))


async def list_voices(core: Core, exchange: Exchange) -> None:
    reply = await forward.collect(core, exchange, await forward.prepare(core, exchange))
    listing, own = msgspec.json.decode(reply), without_cached(msgspec.json.decode(reply, type=Listing))
    shown = {
        "voices": speaking_voices(own.voices, core.facts.profile.abilities),
        "uploaded_voices": own.uploaded_voices,
    }
    await exchange.responder.json({name: shown.get(name, value) for name, value in listing.items()})


async def _has(core: Core, name: str) -> bool:
    listed = msgspec.json.decode(body_or_raise(await core.engine.get(VOICES.path)), type=Listing)
    return any(voice_key(voice["name"]) == voice_key(name) for voice in listed.uploaded_voices)
