"""Wraps the engine's ASGI app, be it the engine's own or a relay to it, and makes the gateway's own requests to it."""

import asyncio
import contextlib
from typing import Any, TypeVar
from urllib.parse import quote

import httpx
import msgspec
from starlette.middleware.errors import ServerErrorMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from omni_sm_serve.adapters.inspection import Adapter
from omni_sm_serve.engine_info import PROFILE_PATH, EngineFacts, EngineProfile, read_profile
from omni_sm_serve.errors import BadGatewayError, StartupError
from omni_sm_serve.gateway.auth import ApiKeys
from omni_sm_serve.gateway.request.call import Call, EngineRequest
from omni_sm_serve.logs import log
from omni_sm_serve.plugin_api import PLACE_PATH, Verdict, place_in_workers
from omni_sm_serve.protocol.error_shape import engine_error, read_engine_error
from omni_sm_serve.protocol.routes import MODELS, OPENAPI, VOICES
from omni_sm_serve.protocol.schema import field_names

_T = TypeVar("_T")
_READ_ATTEMPTS = 5
# Each pause is longer than the last by this much.
READ_PAUSE_SECONDS = 1.0


class EngineClient:
    def __init__(self, app: ASGIApp, keys: ApiKeys) -> None:
        self.app = app
        self.keys = keys
        self._state: Any = None
        self._client = httpx.AsyncClient(
            transport=httpx.ASGITransport(self._call), base_url="http://localhost", trust_env=False
        )

    def mount_in(self, host: Any) -> None:
        """Adopts the state, API keys and error handler of `host`, if that is the engine's own FastAPI app.

        That is so under --middleware, where the gateway sits in the middle of the app's stack.
        """
        if not hasattr(host, "exception_handlers"):
            return
        self._state = host.state
        if keys := getattr(getattr(host.state, "args", None), "api_key", None):
            self.keys = ApiKeys(keys)
        # The engine's catch-all handler sits outside the gateway, where its replies could not be reshaped.
        handled = ServerErrorMiddleware(self.app, handler=host.exception_handlers.get(Exception))

        async def app(scope: Scope, receive: Receive, send: Send) -> None:
            scope.setdefault("app", host)
            try:
                await handled(scope, receive, send)
            except Exception:
                if scope["type"] != "http":
                    raise
                log.exception("The engine raised an error while serving %s.", scope["path"])

        self.app = app

    async def _call(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.app(scope, receive, send)

    def scope_for(self, call: Call, scope: Scope, headers: dict[bytes, bytes]) -> Scope:
        """Returns the ASGI scope that the engine gets.

        It carries the engine's API key: the caller's has been checked, and may be one that the engine lacks.
        """
        if call.needs_key:
            headers = headers | self.keys.engine_headers
        raw_path = call.path if call.path == call.route.path else quote(call.path)
        return {
            **scope,
            "method": call.method,
            "root_path": "",
            "path": call.path,
            "raw_path": raw_path.encode(),
            "query_string": call.query,
            "headers": list(headers.items()),
        }

    async def send(self, request: EngineRequest) -> httpx.Response:
        call, body = request.call, b"".join(request.body)
        headers = request.headers | self.keys.engine_headers
        try:
            return await self._client.request(call.method, quote(call.path), headers=headers, content=body)
        except BadGatewayError:
            raise
        except Exception as error:
            raise BadGatewayError(f"The engine broke off its reply to {call.path} ({error!r}).") from error

    async def get(self, path: str) -> httpx.Response:
        return await self.send(EngineRequest.bodiless(Call(path, "GET")))

    async def delete(self, path: str) -> httpx.Response:
        return await self.send(EngineRequest.bodiless(Call(path, "DELETE")))

    async def post(self, path: str, body: object) -> httpx.Response:
        headers = {b"content-type": b"application/json"}
        return await self.send(EngineRequest(Call(path), [msgspec.json.encode(body)], headers))

    async def profile(self) -> EngineProfile:
        return await read_profile(self._state) or await self._read(PROFILE_PATH, EngineProfile) or EngineProfile()

    async def check_placement(self, path: str, adapter_id: int) -> Verdict:
        """Has the plugin load the adapter in each worker without using it, and returns whether it fits."""
        if hasattr(self._state, "engine_client"):
            return await place_in_workers(self._state, path, adapter_id)
        response = await self.post(PLACE_PATH, [path, adapter_id])
        if failure := failure_of(response):
            return Verdict(error=failure)
        return msgspec.json.decode(response.content, type=Verdict)

    async def schema(self) -> dict[str, Any]:
        return await self._read(OPENAPI.path, dict[str, Any]) or {}

    async def models(self) -> list[dict[str, Any]]:
        listed = await self._read(MODELS.path, _Models)
        return [card for card in listed.data if isinstance(card.get("id"), str)] if listed else []

    async def _read(self, path: str, kind: type[_T]) -> _T | None:
        """Returns a document that the engine serves, or None if it has no such route.

        Any other failure is retried, and then raises StartupError: a default in the document's place would give a
        healthy server without a queue or a warm-up.
        """
        for attempt in range(_READ_ATTEMPTS):
            await asyncio.sleep(attempt * READ_PAUSE_SECONDS)
            try:
                response = await self.get(path)
                if response.status_code == 404:
                    return None
                if (failure := failure_of(response)) is None:
                    return msgspec.json.decode(response.content, type=kind)
            except msgspec.DecodeError as error:
                failure = str(error)
            except BadGatewayError as error:
                await self.get("/health")  # which raises if the engine itself is gone
                failure = str(error)
            log.warning("The engine's %s could not be read (%s).", path, failure)
        raise StartupError(f"The engine's {path} could not be read in {_READ_ATTEMPTS} attempts ({failure}).")

    async def voices(self) -> list[str]:
        """Returns the engine's voices, except "default", which stands for one that the model may not have."""
        try:
            listed = msgspec.json.decode((await self.get(VOICES.path)).content, type=_Voices)
        except msgspec.DecodeError:
            return []
        return [name for name in listed.voices if name != "default"]


class _Models(msgspec.Struct):
    data: list[dict[str, Any]]


class _Voices(msgspec.Struct):
    voices: list[str]


def model_cards(body: bytes) -> list[dict[str, Any]]:
    try:
        return [card for card in msgspec.json.decode(body)["data"] if isinstance(card.get("id"), str)]
    except (msgspec.DecodeError, LookupError, TypeError, AttributeError):
        return []


def body_or_raise(response: httpx.Response) -> bytes:
    """Returns the body of a successful response. Raises EngineError for any other."""
    if not response.is_success:
        raise engine_error(response.status_code, response.content)
    return response.content


def failure_of(response: httpx.Response) -> str | None:
    if response.is_success:
        return None
    return f"{response.status_code}: {read_engine_error(response.status_code, response.content)[:1000]}"


class FactLoader:
    """Keeps `facts` in step with the engine: its profile, its schema, and the adapters that it has loaded."""

    def __init__(self, engine: EngineClient) -> None:
        self._engine = engine
        self.facts = EngineFacts()
        # Names under which the engine may hold an adapter that no caller may get, as a call about it has failed.
        self._stale: set[str] = set()

    async def load(self) -> None:
        self.facts.profile = await self._engine.profile()
        self.facts.schema = await self._engine.schema()
        self.facts.field_names = field_names(self.facts.schema)
        cards = await self._engine.models()
        self.facts.base_names = [card["id"] for card in cards if not card.get("parent")]
        self.facts.loaded_adapters = frozenset(card["id"] for card in cards if card.get("parent")) - self._stale

    async def load_adapter(self, adapter: Adapter) -> None:
        """Registers the adapter with an autoregressive engine, which has to know it by name."""
        if self.facts.profile.kind != "autoregressive" or adapter.name in self.facts.loaded_adapters:
            return
        if adapter.name in self._stale:
            await self._unload(adapter.name)
        self._stale.add(adapter.name)
        body = {"lora_name": adapter.name, "lora_path": adapter.path}
        response = await self._engine.post("/v1/load_lora_adapter", body)
        if not response.is_server_error:
            self._stale.discard(adapter.name)
        if response.status_code == 404 and not adapter.on_hub:
            raise adapter.refusal("the engine loads adapters only with VLLM_ALLOW_RUNTIME_LORA_UPDATING=true")
        if not response.is_success:
            raise adapter.refusal(read_engine_error(response.status_code, response.content).rstrip("."))
        self.facts.loaded_adapters |= {adapter.name}

    async def unload_adapter(self, name: str) -> None:
        if name not in self.facts.loaded_adapters:
            return
        self.facts.loaded_adapters -= {name}
        self._stale.add(name)
        with contextlib.suppress(BadGatewayError):  # callers can no longer select it, and the next load tries again
            await self._unload(name)

    async def _unload(self, name: str) -> None:
        response = await self._engine.post("/v1/unload_lora_adapter", {"lora_name": name})
        if response.is_server_error:
            log.warning(message := f"The engine could not unload the adapter {name!r} ({response.status_code}).")
            raise BadGatewayError(message)
        self._stale.discard(name)
