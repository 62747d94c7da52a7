"""The servers that the benchmarks without a real engine run under uvicorn, each in a process of its own."""

import asyncio
import base64
import contextlib
import io
import math
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import aiohttp
import httpx
import msgspec
import psutil
from PIL import Image
from starlette.types import Receive, Scope, Send

from omni_sm_serve.engine.process import free_port
from omni_sm_serve.engine_info import PROFILE_PATH, Abilities, EngineProfile

GATEWAY = "omni_sm_serve.app:app"
_IMAGES = "/v1/images/generations"
_ABILITIES = Abilities(("audio", "image", "video"), size_multiple=16, max_pixels=2**25)
_PROFILE = EngineProfile(kind="diffusion", main_route=_IMAGES, batch_size=8, lora_backend="peft", abilities=_ABILITIES)
_BODY = {"properties": {name: {} for name in ("prompt", "size", "seed", "num_inference_steps")}}
_OWN_REPLIES = {
    PROFILE_PATH: msgspec.json.encode(asdict(_PROFILE)),
    "/metrics": b"",
    "/openapi.json": msgspec.json.encode(
        {"paths": {_IMAGES: {"post": {"requestBody": {"content": {"application/json": {"schema": _BODY}}}}}}}
    ),
}
_PNG = base64.b64encode(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + (512).to_bytes(4) * 2 + bytes(726)).decode()
_REPLY = msgspec.json.encode({"id": "job", "size": "512x512", "data": [{"b64_json": _PNG}]})


async def engine(scope: Scope, receive: Receive, send: Send) -> None:
    """Reads a request and answers 1 KB: at once, or for `?slow` in pieces. Sockets echo."""
    if scope["type"] == "websocket":
        await receive()
        await send({"type": "websocket.accept"})
        while (message := await receive())["type"] == "websocket.receive":
            await send({**message, "type": "websocket.send"})
        return
    while (await receive()).get("more_body"):
        pass
    body = _OWN_REPLIES.get(scope["path"], _REPLY)
    pieces = 3 if scope["query_string"] == b"slow" else 1
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % (pieces * len(body)))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    for left in reversed(range(pieces)):
        await send({"type": "http.response.body", "body": body, "more_body": left > 0})
        if left:
            await asyncio.sleep(0.01)


class _BareRelay:
    """The least that a relay can do: no checks, no log, no metrics, no streaming, no watch for a disconnect."""

    session: aiohttp.ClientSession | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.session = self.session or aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        headers = [(name.decode(), value.decode()) for name, value in scope["headers"]]
        url, data = os.environ["OMNI_SM_UPSTREAM"] + scope["path"], (await receive())["body"]
        async with self.session.request(scope["method"], url, headers=headers, data=data) as response:
            await send({"type": "http.response.start", "status": response.status, "headers": response.raw_headers})
            await send({"type": "http.response.body", "body": await response.read()})


bare_relay = _BareRelay()


@dataclass
class Running:
    url: str
    process: psutil.Process

    def cpu_seconds(self) -> float:
        return sum(self.process.cpu_times()[:2])


def noise_png(size: int) -> bytes:
    """Of about that many bytes."""
    side = math.isqrt(size // 3)
    Image.frombytes("RGB", (side, side), os.urandom(3 * side * side)).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def peak_bytes(pid: int) -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0])


@contextlib.contextmanager
def running(app: str, **settings: str) -> Iterator[Running]:
    port = free_port()
    command = [sys.executable, "-m", "uvicorn", app, "--port", str(port), "--no-access-log", "--log-level", "error"]
    command += ["--interface", "asgi3", "--timeout-keep-alive", "600", "--lifespan", "on" if app == GATEWAY else "off"]
    environment = {**os.environ, "OMNI_SM_WARMUP": "off", **settings}
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
        try:
            url = f"http://127.0.0.1:{port}"
            while process.poll() is None:
                with contextlib.suppress(httpx.TransportError):
                    if httpx.get(f"{url}/ping", trust_env=False).status_code == 200:
                        break
                time.sleep(0.1)
            yield Running(url, psutil.Process(process.pid))
        finally:
            process.kill()
