"""Handles GET /v1/models, and adds the adapters that the caller can select to the engine's list."""

import asyncio

from omni_sm_serve.adapters.library import Library
from omni_sm_serve.concurrency import on_adapter_checks
from omni_sm_serve.errors import DeadlineError
from omni_sm_serve.gateway import forward
from omni_sm_serve.gateway.core import Core
from omni_sm_serve.gateway.exchange import Exchange
from omni_sm_serve.gateway.request.call import Call
from omni_sm_serve.gateway.upstream.client import model_cards
from omni_sm_serve.protocol import jsoncodec, limits
from omni_sm_serve.protocol.values import Fields

_LONGEST_PAGE = 999  # S3 lists 1,000 keys, and one more than a page shows that another follows


async def list_models(core: Core, exchange: Exchange) -> None:
    listing = await forward.collect(core, exchange, await forward.prepare(core, exchange))
    base = [card for card in model_cards(listing) if not card.get("parent")]
    roots = {adapter.name: adapter.path for adapter in core.registry.all()}
    if not base or not (roots or core.adapter_cache):
        await exchange.responder.whole(exchange.responder.status, listing)
        return

    def card(name: str) -> Fields:
        return {**base[0], "id": name, "root": roots.get(name, name), "parent": base[0]["id"]}

    reply: Fields = {"object": "list", "data": [*base, *map(card, roots)]}
    if core.adapter_cache:
        names, last = await _page_of(core.adapter_cache.library, exchange.call)
        first = [] if exchange.call.parameter("after") else reply["data"]
        cards = [card(name) for name in names if name not in roots]
        reply |= {"data": first + cards, "has_more": last is not None, "last_id": last}
    await exchange.responder.whole(exchange.responder.status, b"".join(jsoncodec.encode(reply)))


async def _page_of(library: Library, call: Call) -> tuple[list[str], str | None]:
    size = call.page_size(least=1, most=_LONGEST_PAGE)
    try:
        async with asyncio.timeout(limits.STORE_SECONDS):
            return await on_adapter_checks(library.page, call.tenant, call.parameter("after") or "", size)
    except TimeoutError:
        raise DeadlineError(f"OMNI_SM_ADAPTERS did not answer within {limits.STORE_SECONDS:g} s. Retry.") from None
