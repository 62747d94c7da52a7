"""Handles GET /v1/models and /v1/models/ID, and adds the adapters that the caller can select to the engine's list."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

from msgspec.structs import replace

from omni_sm_serve.concurrency import on_adapter_checks
from omni_sm_serve.errors import DeadlineError, NotFoundError, quoted
from omni_sm_serve.gateway import forward
from omni_sm_serve.gateway.core import Core
from omni_sm_serve.gateway.exchange import Exchange
from omni_sm_serve.gateway.request.call import EngineRequest
from omni_sm_serve.gateway.upstream.client import model_cards
from omni_sm_serve.protocol import jsoncodec, limits
from omni_sm_serve.protocol.routes import MODELS, canonical
from omni_sm_serve.protocol.values import Fields

_T = TypeVar("_T")
_LONGEST_PAGE = 999  # S3 lists 1,000 keys, and one more than a page shows that another follows


async def list_models(core: Core, exchange: Exchange) -> None:
    listing, call = await _engines_listing(core, exchange), exchange.call
    base = _base_cards(listing)
    roots = {adapter.name: adapter.path for adapter in core.registry.all()}
    if not base or not (roots or core.adapter_cache):
        await exchange.responder.whole(exchange.responder.status, listing)
        return
    reply: Fields = {"object": "list", "data": [*base, *(_card(base[0], *named) for named in roots.items())]}
    if core.adapter_cache:
        after, size = call.parameter("after") or "", call.page_size(least=1, most=_LONGEST_PAGE)
        names, last = await _in_time(on_adapter_checks(core.adapter_cache.library.page, call.tenant, after, size))
        cards = [_card(base[0], name, name) for name in names if name not in roots]
        reply |= {"data": ([] if after else reply["data"]) + cards, "has_more": last is not None, "last_id": last}
    await exchange.responder.whole(exchange.responder.status, b"".join(jsoncodec.encode(reply)))


async def describe_model(core: Core, exchange: Exchange) -> None:
    listing, call = await _engines_listing(core, exchange), exchange.call
    cards, name = _base_cards(listing), call.path.removeprefix(f"{MODELS.path}/")
    if cards:
        cards += [_card(cards[0], adapter.name, adapter.path) for adapter in core.registry.all()]
    # An id is often a path, whose leading slash the route has lost.
    found = next((card for card in cards if canonical(card["id"]) == canonical(name)), None)
    if cards and not found and core.adapter_cache:
        version = await _in_time(on_adapter_checks(core.adapter_cache.library.find, name, call.tenant, only_own=False))
        found = _card(cards[0], name, name) if version else None
    if not found:
        raise NotFoundError(f"Unknown model {quoted(name)}. GET /v1/models lists the ids.", param="model")
    await exchange.responder.whole(200, b"".join(jsoncodec.encode(found)))


async def _engines_listing(core: Core, exchange: Exchange) -> bytes:
    await forward.accept_bodiless(core, exchange)
    return await forward.collect(core, exchange, EngineRequest.bodiless(replace(exchange.call, path=MODELS.path)))


def _base_cards(listing: bytes) -> list[Fields]:
    return [card for card in model_cards(listing) if not card.get("parent")]


def _card(base: Fields, name: str, root: str) -> Fields:
    return {**base, "id": name, "root": root, "parent": base["id"]}


async def _in_time(asking_the_library: Awaitable[_T]) -> _T:
    try:
        async with asyncio.timeout(limits.STORE_SECONDS):
            return await asking_the_library
    except TimeoutError:
        raise DeadlineError(f"OMNI_SM_ADAPTERS did not answer within {limits.STORE_SECONDS:g} s. Retry.") from None
