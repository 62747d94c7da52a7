"""python -m benchmarks.soak: 100,000 mixed requests, a tenth abandoned midway, and 500 sockets, on a fake engine.

Exits non-zero on a 5xx, or if memory, descriptors or slots grow.
"""

import asyncio
import base64
import json
import random
import tempfile
from collections import Counter
from pathlib import Path

import aiohttp
import uvloop
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.apps import GATEWAY, Running, noise_png, running
from tests.support.adapters import write_adapter

ROUNDS, REQUESTS, CLIENTS, SOCKETS = 10, 10_000, 64, 500
LIMIT_SECONDS = 900
IMAGE = base64.b64encode(noise_png(60_000)).decode()
MIX = [
    ("/v1/images/generations", {"prompt": "x", "lora": "ink"}, 200),
    ("/v1/images/generations", {"prompt": "x", "lora": "oil"}, 200),
    ("/v1/audio/speech?slow", {"input": "x"}, 200),
    ("/v1/videos/sync?slow", {"prompt": "x", "input_reference": IMAGE}, 200),
    ("/v1/videos", {"prompt": "x"}, 200),
    ("/v1/chat/completions", {"messages": []}, 200),
    ("/v1/realtime/sessions?slow", {"prompt": "x"}, 200),
    ("/v1/images/generations", {"lora": "unknown"}, 404),
    ("/v1/omni/sleep", {}, 403),
]


async def abandon(server: Running, route: str, body: bytes, chance: random.Random) -> None:
    """Leaves during the upload, in the queue, or during the reply."""
    _, writer = await asyncio.open_connection(*server.url.removeprefix("http://").split(":"))
    head = f"POST {route} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n".encode()
    writer.write(head + (body[: len(body) // 2] if chance.random() < 0.3 else body))
    await asyncio.sleep(chance.random() * 0.05)
    writer.transport.abort()


async def requests(server: Running, session: aiohttp.ClientSession, chance: random.Random) -> Counter[str]:
    outcomes: Counter[str] = Counter()
    todo = iter(range(REQUESTS))

    async def client() -> None:
        for number in todo:
            route, body, expected = chance.choice(MIX)
            if number % 10 == 0:
                await abandon(server, route, json.dumps(body).encode(), chance)
                outcomes["abandoned"] += 1
                continue
            headers = {"X-Amzn-SageMaker-Custom-Attributes": f"route={route}"}
            async with session.post("/invocations", json=body, headers=headers) as response:
                await response.read()
            outcomes["as expected" if response.status == expected else f"unexpected {response.status}"] += 1

    await asyncio.gather(*(client() for _ in range(CLIENTS)))
    return outcomes


async def sockets(session: aiohttp.ClientSession) -> None:
    """All open at once."""
    opened = await asyncio.gather(*(session.ws_connect("/v1/realtime") for _ in range(SOCKETS)))
    for websocket in opened:
        await websocket.send_bytes(b'{"type":"ping"}')
        if await websocket.receive_str() != '{"type":"ping"}':
            raise SystemExit("A socket did not echo.")
    await asyncio.gather(*(websocket.close() for websocket in opened))


async def at_rest(server: Running) -> dict[str, float]:
    await asyncio.sleep(5)  # the relay's idle connections close
    async with aiohttp.ClientSession(server.url) as session, session.get("/metrics") as response:
        samples = [s for family in text_string_to_metric_families(await response.text()) for s in family.samples]
    held = ("queue_depth", "queue_bytes", "admitted_requests", "open_sockets")
    return {
        "MB": round(server.process.memory_info().rss / 2**20),
        "descriptors": server.process.num_fds(),
        "held": sum(s.value for s in samples if s.name.removeprefix("omni_sm_") in held),
        "5xx": sum(s.value for s in samples if s.name == "omni_sm_requests_total" and s.labels["status"] >= "500"),
    }


async def soak(server: Running) -> None:
    chance, states = random.Random(0), []
    total: Counter[str] = Counter()
    for _ in range(ROUNDS):
        async with aiohttp.ClientSession(server.url, connector=aiohttp.TCPConnector(limit=0)) as session:
            total += (await asyncio.gather(requests(server, session, chance), sockets(session)))[0]
        states.append(await at_rest(server))
        print(dict(total), states[-1], flush=True)
    settled, last = states[2], states[-1]  # the first rounds grow the heap to its working size
    grew = last["MB"] > 1.1 * settled["MB"] or last["descriptors"] > settled["descriptors"] + 2
    if grew or last["5xx"] or any(state["held"] for state in states) or len(total) > 2:
        raise SystemExit("The soak failed.")


def main() -> None:
    with tempfile.TemporaryDirectory() as model, running("benchmarks.apps:engine") as engine:
        for name in ("ink", "oil"):
            write_adapter(Path(model, "adapters", name))
        with running(
            GATEWAY, OMNI_SM_UPSTREAM=engine.url, OMNI_SM_MODEL_DIR=model, SM_VLLM_ENABLE_LORA="true"
        ) as gateway:
            uvloop.run(asyncio.wait_for(soak(gateway), LIMIT_SECONDS))


if __name__ == "__main__":
    main()
