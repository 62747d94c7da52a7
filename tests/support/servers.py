"""Real servers on loopback. HTTPX's ASGI transport collects a whole reply, so it cannot show streaming."""

import asyncio
import contextlib
import http.client
import json
import socket
import threading
import time

import httpx
import uvicorn
from prometheus_client.parser import text_string_to_metric_families
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from omni_sm_serve.protocol.error_shape import error_type

ATTRIBUTES = "X-Amzn-SageMaker-Custom-Attributes"


def wait_until(condition, seconds=30):
    """Returns the condition's first true value. A long wait polls less often, to leave the CPU to what it waits for."""
    began = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - began
        assert waited < seconds, f"still not true after {seconds} s"
        time.sleep(min(0.005 + waited / 50, 0.05))
    return value


class _QuickServer(uvicorn.Server):
    """Without uvicorn's 0.1 s ticks, which would add up to most of the fast tier's time."""

    async def main_loop(self):
        self.loop, self.stopping = asyncio.get_running_loop(), asyncio.Event()
        self.running.set()
        await self.stopping.wait()

    async def shutdown(self, sockets=None):
        for server in self.servers:
            server.close()
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await self.lifespan.shutdown()


@contextlib.contextmanager
def run_app(app, port=0, **config):
    """Serves an ASGI app in a thread. Yields its URL; `url.loop` is its event loop."""
    with socket.create_server(("127.0.0.1", port), backlog=1024) as listener:
        server = _QuickServer(uvicorn.Config(app, log_config=None, interface="asgi3", **config))
        server.running = threading.Event()
        url = Url(f"http://127.0.0.1:{listener.getsockname()[1]}")
        thread = threading.Thread(target=server.run, args=[[listener.dup()]], daemon=True)
        thread.start()
        assert server.running.wait(10)
        url.loop = server.loop
        try:
            yield url
        finally:
            server.loop.call_soon_threadsafe(server.stopping.set)
            thread.join(10)


class Url(str):
    loop = None


class Client(httpx.Client):
    """A caller that comes through SageMaker."""

    def __init__(self, url):
        super().__init__(base_url=url, timeout=120, trust_env=False, verify=False)
        self.url = url

    def invoke(self, route, body=None, *, attributes="", headers=None, **request):
        header = {ATTRIBUTES: f"route={route},{attributes}" if route else attributes}
        return self.post("/invocations", headers=header | (headers or {}), json=body, **request)

    @contextlib.contextmanager
    def raw_call(self, route, body):
        """A caller who sends a request, and leaves at the end of the block."""
        connection = http.client.HTTPConnection(self.base_url.host, self.base_url.port)
        with contextlib.closing(connection):
            connection.request("POST", route, json.dumps(body))
            yield

    def socket(self, path, **options):
        return connect(self.url.replace("http", "ws") + path, proxy=None, max_size=None, **options)

    def metric(self, name, **labels):
        samples = [s for family in text_string_to_metric_families(self.get("/metrics").text) for s in family.samples]
        return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())


def error_of(response, status):
    """Checks the status and the one error shape, and returns the message."""
    assert response.status_code == status, response.text[:500]
    assert len(response.content) < 2048
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert (error["code"], error["type"]) == (status, error_type(status))
    return error["message"]


def remarks_of(response):
    """The reply's custom attributes without its id and usage, or None if that leaves nothing."""
    pairs = response.headers[ATTRIBUTES].split(";")
    return ";".join(pair for pair in pairs if not pair.startswith(("id=", "usage="))) or None


def request_lines(logged, count, message="request"):
    """Waits for this many log lines of requests, and returns their fields."""

    def lines():
        return [record.fields for record in logged.records if record.message == message]

    wait_until(lambda: len(lines()) >= count)
    return lines()


def closing_of(websocket):
    """Reads to the end. Returns the frames, the close code and the reason."""
    frames = []
    try:
        while True:
            frames.append(websocket.recv(60))
    except ConnectionClosed:
        return frames, websocket.close_code, websocket.close_reason
