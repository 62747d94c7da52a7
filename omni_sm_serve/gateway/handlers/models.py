"""Handles GET /v1/models, and adds the adapters that callers can select to the engine's list."""

from omni_sm_serve.adapters.inspection import Adapter
from omni_sm_serve.gateway import forward
from omni_sm_serve.gateway.core import Core
from omni_sm_serve.gateway.exchange import Exchange
from omni_sm_serve.gateway.upstream.client import model_cards
from omni_sm_serve.protocol import jsoncodec


async def list_models(core: Core, exchange: Exchange) -> None:
    listing = await forward.collect(core, exchange, await forward.prepare(core, exchange))
    await exchange.responder.whole(exchange.responder.status, _with_adapters(listing, core.registry.all()))


def _with_adapters(listing: bytes, adapters: list[Adapter]) -> bytes:
    base = [card for card in model_cards(listing) if not card.get("parent")]
    if not base or not adapters:
        return listing
    cards = [{**base[0], "id": adapter.name, "root": adapter.path, "parent": base[0]["id"]} for adapter in adapters]
    return b"".join(jsoncodec.encode({"object": "list", "data": base + cards}))
