"""Handles POST /adapters and DELETE /adapters/NAME, by which SageMaker registers and removes adapters."""

import asyncio
from urllib.parse import parse_qsl

from omni_sm_serve.adapters.inspection import Adapter
from omni_sm_serve.concurrency import offload, on_disk
from omni_sm_serve.errors import BadRequestError, NotFoundError, quoted
from omni_sm_serve.gateway.core import Core
from omni_sm_serve.gateway.exchange import Exchange
from omni_sm_serve.gateway.request.body import parse_body
from omni_sm_serve.logs import log
from omni_sm_serve.protocol.routes import CHAT, IMAGES
from omni_sm_serve.protocol.values import Fields

_TEXT = b"text/plain; charset=utf-8"
_LONGEST_NAME = 128


async def register(core: Core, exchange: Exchange) -> None:
    body = await exchange.read_body(core.settings.max_body_bytes)
    fields = await offload(len(body), parse_body, body, {}, exchange.call.route) or {}
    fields = dict(parse_qsl(exchange.call.query.decode(errors="replace"))) | fields
    name, source = _name_and_source(fields, core.facts.base_names)
    _check_takes_adapters(core)
    preload = str(fields.get("preload")).lower() != "false"
    # The task continues if SageMaker times out during a compilation, so that its retry finds the work done.
    adding = core.in_flight.detach(_add(core, name, source, preload=preload))
    await exchange.unless_left(asyncio.shield(adding))
    await exchange.responder.whole(200, f"Adapter {name} registered".encode(), _TEXT)


async def unregister(core: Core, exchange: Exchange) -> None:
    name, registry = exchange.call.last_segment, core.registry
    registry.check_enabled()
    if registry.default and name == registry.default.name:
        raise BadRequestError(f"{quoted(name)} is the default adapter (SM_VLLM_LORA_PATH), and cannot be removed.")
    if registry.named.pop(name, None) is None:
        raise NotFoundError(f"Unknown adapter {quoted(name)}. {registry.hint_for(name)}")
    await core.fact_loader.unload_adapter(name)
    log.info("Removed the adapter %r.", name)
    await exchange.responder.whole(200, f"Adapter {name} unregistered".encode(), _TEXT)


def _name_and_source(fields: Fields, base_names: list[str]) -> tuple[str, str]:
    name, source = fields.get("name"), fields.get("src")
    if not (isinstance(name, str) and isinstance(source, str) and name and source):
        raise BadRequestError("POST /adapters needs name and src, as JSON or as query parameters.")
    is_plain = len(name) <= _LONGEST_NAME and name.isprintable() and "/" not in name
    if not is_plain or name in base_names:
        raise BadRequestError(
            f"name must be at most {_LONGEST_NAME} characters, have no slash, and differ from the model's name.",
            param="name",
        )
    return name, source


def _check_takes_adapters(core: Core) -> None:
    core.registry.check_enabled()
    route = core.runner.main_route or CHAT
    if core.facts.profile.kind == "unknown":
        route = IMAGES
    if obstacle := core.selector.obstacle(route):
        raise BadRequestError(obstacle)


async def _add(core: Core, name: str, source: str, *, preload: bool) -> None:
    async with core.adapter_locks.setdefault(name, asyncio.Lock()):  # the engine holds one adapter under a name
        adapter = await on_disk(core.registry.by_path, name, source)
        core.selector.check_files(adapter)
        _check_name_is_free(core, adapter)
        try:
            await core.fact_loader.load_adapter(adapter)
            if preload:
                await core.precompiler.add(adapter)
            core.registry.named.setdefault(name, adapter)
        finally:
            if name not in core.registry.named:
                await core.fact_loader.unload_adapter(name)
    log.info("Registered the adapter %r from %s.", name, adapter.path)


def _check_name_is_free(core: Core, adapter: Adapter) -> None:
    known = core.registry.named.get(adapter.name)
    if known and known.path != adapter.path:
        raise BadRequestError(
            f"{quoted(adapter.name)} is already the adapter in {known.path}. Delete it first.", param="name"
        )
