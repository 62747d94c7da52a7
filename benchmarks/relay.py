"""python -m benchmarks.relay: CPU per relayed 1 KB request with 256 in flight, against a bare aiohttp relay."""

import asyncio
import contextlib
import json
import statistics

import aiohttp
import uvloop

from benchmarks.apps import GATEWAY, Running, running

IN_FLIGHT, REQUESTS, ROUNDS = 256, 5_000, 21
BODY = json.dumps({"prompt": "word " * 190, "size": "512x512", "num_inference_steps": 8, "seed": 1}).encode()
# The second is held in the queue, which lets 16 into the engine.
ROUTES = {"gateway": "/v1/realtime/sessions", "gateway, through the queue": "/v1/images/generations"}


async def cpu_per_request(server: Running, route: str) -> float:
    todo = iter(range(REQUESTS))
    headers = {"Content-Type": "application/json", "X-Amzn-SageMaker-Custom-Attributes": f"route={route}"}

    async def client(session: aiohttp.ClientSession) -> None:
        for _ in todo:
            async with session.post(f"{server.url}/invocations", data=BODY, headers=headers) as response:
                await response.read()

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), raise_for_status=True) as session:
        before = server.cpu_seconds()
        await asyncio.gather(*(client(session) for _ in range(IN_FLIGHT)))
        return (server.cpu_seconds() - before) / REQUESTS


def main() -> None:
    with contextlib.ExitStack() as stack:
        upstream = stack.enter_context(running("benchmarks.apps:engine")).url
        bare = stack.enter_context(running("benchmarks.apps:bare_relay", OMNI_SM_UPSTREAM=upstream))
        gateway = stack.enter_context(running(GATEWAY, OMNI_SM_UPSTREAM=upstream))
        cases = {"bare relay": (bare, "/")} | {label: (gateway, route) for label, route in ROUTES.items()}
        rounds = [{label: uvloop.run(cpu_per_request(*case)) for label, case in cases.items()} for _ in range(ROUNDS)]
    for label in cases:
        ratio = statistics.median(costs[label] / costs["bare relay"] for costs in rounds)
        print(f"{label}: {1000 * statistics.median(costs[label] for costs in rounds):.3f} ms, {ratio:.2f}x")


if __name__ == "__main__":
    main()
