"""Handles the upload and the list of voices when OMNI_SM_STORE is not set. The engine then keeps the voices."""

import asyncio

import msgspec

from omni_sm_serve.gateway import forward
from omni_sm_serve.gateway.core import Core
from omni_sm_serve.gateway.exchange import Exchange
from omni_sm_serve.gateway.handlers import default
from omni_sm_serve.gateway.request.voice_fields import has_default_voice, speaking_voices
from omni_sm_serve.gateway.upstream.client import body_or_raise
from omni_sm_serve.gateway.voices import uploads
from omni_sm_serve.gateway.voices.stored_voices import Listing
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
    abilities = core.facts.profile.abilities
    if has_default_voice(abilities):
        await default.pass_on(core, exchange)
        return
    listing = msgspec.json.decode(await forward.collect(core, exchange, await forward.prepare(core, exchange)))
    await exchange.responder.json(listing | {"voices": speaking_voices(listing["voices"], abilities)})


async def _has(core: Core, name: str) -> bool:
    listed = msgspec.json.decode(body_or_raise(await core.engine.get(VOICES.path)), type=Listing)
    return any(voice_key(voice["name"]) == voice_key(name) for voice in listed.uploaded_voices)
