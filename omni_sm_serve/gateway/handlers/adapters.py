"""SageMaker's POST /adapters and DELETE /adapters/NAME, and the adapters in /v1/models."""

from typing import Any
from urllib.parse import parse_qsl

from omni_sm_serve.errors import BadRequestError, NotFoundError, quoted
from omni_sm_serve.gateway.request.call import Call
from omni_sm_serve.gateway.request.offload import on_disk
from omni_sm_serve.gateway.request.selection import Selector
from omni_sm_serve.gateway.upstream.inner import Inner, failure_of, model_cards
from omni_sm_serve.gateway.upstream.warmup import Warmup
from omni_sm_serve.logs import log
from omni_sm_serve.protocol import jsoncodec
from omni_sm_serve.protocol.routes import CHAT, IMAGES
from omni_sm_serve.protocol.values import Fields


async def register(fields: Fields, query: bytes, selector: Selector, warmup: Warmup, inner: Inner) -> str:
    registry, kind = selector.registry, selector.profile.kind
    request = dict(parse_qsl(query.decode(errors="replace"))) | fields
    name, source = request.get("name"), request.get("src")
    if not (isinstance(name, str) and isinstance(source, str) and name and source):
        raise BadRequestError("POST /adapters needs name and src, as JSON or as query parameters.")
    if len(name) > 128 or not name.isprintable() or "/" in name or name in selector.base_names:
        raise BadRequestError(
            "name must be at most 128 characters, have no slash, and not be the model's.", param="name"
        )
    registry.check_enabled()
    if obstacle := selector.obstacle(IMAGES if kind == "unknown" else warmup.main_route or CHAT):
        raise BadRequestError(obstacle)
    adapter = await on_disk(registry.by_path, name, source)
    selector.check_files(adapter)
    _check_name_is_free(selector, name, adapter.path)
    if kind == "autoregressive" and name not in selector.engine_adapters:
        await _tell_engine(inner, "/v1/load_lora_adapter", lora_name=name, lora_path=adapter.path)
        selector.engine_adapters.add(name)
    try:
        if str(request.get("preload")).lower() != "false":
            await warmup.add(adapter)
        _check_name_is_free(selector, name, adapter.path)
    except BadRequestError:
        if name not in registry.named:
            await _unload(name, selector, inner)
        raise
    registry.named.setdefault(name, adapter)
    log.info("Registered the adapter %r from %s.", name, adapter.path)
    return f"Adapter {name} registered"


async def unregister(name: str, selector: Selector, inner: Inner) -> str:
    selector.registry.check_enabled()
    if (default := selector.registry.default) and name == default.name:
        raise BadRequestError(f"{quoted(name)} is the default adapter (SM_VLLM_LORA_PATH), and cannot be removed.")
    if selector.registry.named.pop(name, None) is None:
        known = ", ".join(sorted(selector.registry.named)) or "none"
        raise NotFoundError(f"Unknown adapter {quoted(name)}. Known adapters: {known}")
    await _unload(name, selector, inner)
    log.info("Removed the adapter %r.", name)
    return f"Adapter {name} unregistered"


def list_models(engine_reply: bytes, selector: Selector) -> bytes:
    base = [card for card in model_cards(engine_reply) if not card.get("parent")]
    if not base or not selector.registry.all():
        return engine_reply
    adapters: list[dict[str, Any]] = [
        {**base[0], "id": adapter.name, "root": adapter.path, "parent": base[0]["id"]}
        for adapter in selector.registry.all()
    ]
    return b"".join(jsoncodec.encode({"object": "list", "data": base + adapters}))


def _check_name_is_free(selector: Selector, name: str, path: str) -> None:
    known = selector.registry.named.get(name)
    if known and known.path != path:
        raise BadRequestError(f"{quoted(name)} is already the adapter in {known.path}. Delete it first.", param="name")


async def _unload(name: str, selector: Selector, inner: Inner) -> None:
    if name in selector.engine_adapters:
        selector.engine_adapters.discard(name)
        try:
            await _tell_engine(inner, "/v1/unload_lora_adapter", lora_name=name)
        except BadRequestError as error:  # callers can no longer reach it, which is what matters
            log.warning("%s", error)


async def _tell_engine(inner: Inner, path: str, **body: str) -> None:
    call = Call(path, headers={b"content-type": b"application/json"}, body=jsoncodec.encode(body))
    if failure := failure_of(await inner.send(call)):
        raise BadRequestError(
            f"The engine refused {path} ({failure}). An autoregressive model takes adapters only on vLLM-Omni 0.28, "
            "with --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=true."
        )
