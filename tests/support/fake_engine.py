"""A small engine for edge cases. It reads forms with the real engine's parser, and records what it gets."""

import asyncio
import base64
import hashlib
import json
import threading
from dataclasses import asdict, dataclass, field, replace

from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.websockets import WebSocket

from omni_sm_serve.engine_info import PROFILE_PATH, Abilities, EngineProfile
from omni_sm_serve.plugin_api import PLACE_PATH

DIFFUSION = EngineProfile("0.28.0", "diffusion", "/v1/images/generations", lora_backend="peft")
FUSED = replace(DIFFUSION, lora_way="fused", lora_way_reason="")
LAYERS = replace(DIFFUSION, lora_way="layers", lora_way_reason="the weights are quantised")
KNOWN = replace(DIFFUSION, abilities=Abilities(("image",), uses_alpha=False, max_pixels=2048**2))
AUTOREGRESSIVE = EngineProfile("0.28.0", "autoregressive", "/v1/chat/completions", lora_backend="peft")


@dataclass
class File:
    filename: str
    content_type: str
    data: bytes


@dataclass
class Seen:
    method: str
    path: str
    query: str
    headers: dict
    body: bytes = b""
    parts: list = field(default_factory=list)

    @property
    def fields(self):
        return dict(self.parts) if self.parts else json.loads(self.body or "{}")

    @property
    def lora(self):
        lora = self.fields.get("lora")
        return json.loads(lora) if isinstance(lora, str) else lora


async def opened(event):
    """Waits for a threading.Event that the test sets."""
    while not event.is_set():  # noqa: ASYNC110
        await asyncio.sleep(0.002)


class FakeEngine:
    """`handlers[path]` replaces a reply: `async def handler(request, seen)`, or `handler(websocket)` for a socket."""

    def __init__(self):
        self.profile = DIFFUSION
        self.models = [{"id": "base", "object": "model", "parent": None}]
        self.schema = None
        self.health = 200
        self.handlers = {}
        self.seen = []
        self.frames = []
        self.ignored_adapters = set()
        # The names of the files that the plugin has been asked to place, and its verdicts on some.
        self.placed = []
        self.verdicts = {}
        # While this is clear, every recorded request waits.
        self.gate = threading.Event()
        self.gate.set()

    @property
    def last(self):
        return self.seen[-1]

    def reply(self, path, response):
        async def handler(request, seen):
            return response

        self.handlers[path] = handler

    async def __call__(self, scope, receive, send):
        if scope["type"] == "http":
            response = await self._http(Request(scope, receive))
            await response(scope, receive, send)
        elif scope["type"] == "websocket":
            websocket = WebSocket(scope, receive, send)
            self.seen.append(Seen("WS", scope["path"], scope["query_string"].decode(), dict(websocket.headers)))
            await websocket.accept()
            await self.handlers.get(scope["path"], self._echo)(websocket)
        else:
            for event in ("startup", "shutdown"):
                await receive()
                await send({"type": f"lifespan.{event}.complete"})

    async def _http(self, request):
        path = request.scope["path"]
        if path not in self.handlers and (background := self._background(path)):
            return background
        if path == PLACE_PATH:
            self.placed.append((await request.json())[0].rpartition("/")[2])
            await opened(self.gate)
            return JSONResponse(self.verdicts.get(self.placed[-1], {}))
        seen = Seen(request.method, path, request.url.query, dict(request.headers), await request.body())
        try:
            async with request.form() as form:
                for name, value in form.multi_items():
                    is_file = isinstance(value, UploadFile)
                    seen.parts.append(
                        (name, File(value.filename, value.content_type, await value.read()) if is_file else value)
                    )
        except Exception as error:
            return JSONResponse({"detail": error.detail if isinstance(error, HTTPException) else str(error)}, 400)
        self.seen.append(seen)
        await opened(self.gate)
        return await self.handlers.get(path, self._render)(request, seen)

    def _background(self, path):
        """What the gateway asks by itself is not recorded."""
        if path == "/health":
            return Response(status_code=self.health)
        if path == PROFILE_PATH:
            return JSONResponse(asdict(self.profile)) if self.profile else JSONResponse({"detail": "Not Found"}, 404)
        if path == "/v1/models":
            return JSONResponse({"object": "list", "data": self.models})
        if path == "/openapi.json":
            return JSONResponse(self.schema) if self.schema else JSONResponse({"detail": "Not Found"}, 404)
        if path == "/metrics":
            return PlainTextResponse("# TYPE vllm_omni:num_requests_running gauge\nvllm_omni:num_requests_running 3\n")
        return None

    async def _render(self, request, seen):
        """Its "media" depends on the adapter and on nothing else."""
        lora = seen.lora if "json" in seen.headers.get("content-type", "") or seen.parts else None
        name = lora["name"] if lora and lora["scale"] and lora["name"] not in self.ignored_adapters else ""
        media = hashlib.sha512(name.encode()).digest()
        if seen.path == "/v1/videos/sync":
            return Response(media, media_type="video/mp4")
        if seen.path in ("/v1/audio/speech", "/v1/audio/generate"):
            return Response(media, media_type="audio/wav")
        return JSONResponse({"created": len(self.seen), "data": [{"b64_json": base64.b64encode(media).decode()}]})

    async def _echo(self, websocket):
        while (message := await websocket.receive())["type"] == "websocket.receive":
            data = message["bytes"] if message.get("text") is None else message["text"]
            self.frames.append(data)
            await (websocket.send_text if isinstance(data, str) else websocket.send_bytes)(data)
        self.frames.append((message["code"], message.get("reason")))
