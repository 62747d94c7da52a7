"""python -m benchmarks.adapters MODEL_DIR: the gateway against the bare engine, on an image model with adapters.

It starts `serve` once. "Bare" is that server's own engine, called at its port, so both sides have the same flags,
weights and compiled code.
"""

import argparse
import asyncio
import base64
import io
import random
import re
import statistics
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import aiohttp
import numpy as np
from PIL import Image

from omni_sm_serve.launch import LaunchedServer

ROUTE = "/v1/images/generations"
BURST, GAP_SECONDS = 32, 0.005


@dataclass
class Result:
    adapter: str | None
    seconds: float
    png: str

    def pixels(self) -> np.ndarray:
        return np.asarray(Image.open(io.BytesIO(base64.b64decode(self.png))), dtype=np.float32)


@dataclass
class Target:
    session: aiohttp.ClientSession
    url: str
    model: Path
    size: str
    steps: int

    async def image(self, adapter: str | None, size: str | None = None) -> Result:
        body = {"prompt": "a fox", "size": size or self.size, "num_inference_steps": self.steps, "seed": 7}
        if adapter:  # the engine's own form, which both sides take
            body["lora"] = {"name": adapter, "path": str(self.model / "adapters" / adapter)}
        started = time.perf_counter()
        headers = {"X-Amzn-SageMaker-Custom-Attributes": f"route={ROUTE}"}
        async with self.session.post(self.url, json=body, headers=headers) as response:
            reply = await response.json()
        if response.status != 200:
            raise SystemExit(f"{self.url} answered {reply}")
        return Result(adapter, time.perf_counter() - started, reply["data"][0]["b64_json"])

    async def burst(self, adapters: Sequence[str]) -> tuple[float, list[Result]]:
        async def after(index: int, adapter: str) -> Result:
            await asyncio.sleep(index * GAP_SECONDS)
            return await self.image(adapter)

        started = time.perf_counter()
        results = await asyncio.gather(*(after(*pair) for pair in enumerate(adapters)))
        return time.perf_counter() - started, results

    async def loop(self, clients: int, adapters: Sequence[str | None]) -> tuple[float, list[Result]]:
        """Each client sends the next request of the list as soon as its last one is answered."""
        todo, results = iter(adapters), []

        async def client() -> None:
            for adapter in todo:
                results.append(await self.image(adapter))

        started = time.perf_counter()
        await asyncio.gather(*(client() for _ in range(clients)))
        return time.perf_counter() - started, results


def check_own_adapter(results: list[Result], solo: dict[str | None, np.ndarray]) -> None:
    """Dropping or swapping adapters must not win."""
    own, others = [], []
    for result in results:
        pixels = result.pixels()
        distances = {name: float(np.abs(pixels - image).mean()) for name, image in solo.items()}
        own.append(distances.pop(result.adapter))
        others.append(min(distances.values()))
        if own[-1] >= others[-1]:
            raise SystemExit(f"A reply for {result.adapter} is closer to another: {own[-1]} against {distances}")
    print(f"  each closest to its own solo image (at most {max(own):.2f} of 255; others from {min(others):.2f})")


async def with_adapters(gateway: Target, bare: Target, options: argparse.Namespace) -> None:
    names = sorted(path.name for path in (options.model / "adapters").iterdir())
    first, *later = [(await gateway.image(names[0], options.first_size)).seconds for _ in range(4)]
    typical = statistics.median(later)
    print(
        f"First adapter request at {options.first_size}: {first:.2f} s, later {typical:.2f} s: {first / typical:.2f}x"
    )
    solo = {name: (await gateway.image(name)).pixels() for name in [None, *names]}

    interleaved = [names[index % len(names)] for index in range(BURST)]
    cold, _ = await gateway.burst(interleaved)
    ours, results = await gateway.burst(interleaved)
    presorted, _ = await bare.burst(sorted(interleaved))
    theirs, _ = await bare.burst(interleaved)
    print(f"Burst of {BURST}: gateway {ours:.1f} s (first {cold:.1f}), bare {theirs:.1f}, pre-sorted {presorted:.1f} s")
    print(f"  {theirs / ours:.2f}x the bare engine's throughput, {presorted / ours:.2f} of the pre-sorted burst's")
    check_own_adapter(results, solo)

    chosen = random.Random(0).choices(names, k=options.loop_requests)
    for label, target in (("gateway", gateway), ("bare", bare)):
        seconds, results = await target.loop(32, chosen)
        p50, p99 = np.percentile([result.seconds for result in results], [50, 99])
        print(f"32 clients, {label}: {len(chosen) / seconds:.2f}/s, p50 {p50:.1f} s, p99 {p99:.1f} s")
        check_own_adapter(results, solo)


async def without_adapters(gateway: Target, bare: Target, options: argparse.Namespace) -> None:
    """How 8 clients split into batches is a race inside the engine, so only many short rounds give a ratio."""
    gateway, bare = (replace(target, steps=options.plain_steps) for target in (gateway, bare))
    for target in (gateway, bare):
        await target.loop(8, [None] * 16)  # opens the connections
    for clients, requests, seconds in [(1, 1, options.plain_seconds / 3), (8, 24, options.plain_seconds * 2 / 3)]:
        rounds: list[tuple[float, float]] = []
        end = time.monotonic() + seconds
        while len(rounds) < 10 or time.monotonic() < end:
            # This order cancels drift.
            took = [(await target.loop(clients, [None] * requests))[0] for target in (gateway, bare, bare, gateway)]
            rounds.append((took[0] + took[3], took[1] + took[2]))
        ours, theirs = np.transpose(rounds)
        ratio, sent = theirs.sum() / ours.sum(), 2 * requests * len(rounds)
        error = np.std(theirs - ratio * ours, ddof=1) / np.sqrt(len(rounds)) / ours.mean()
        print(
            f"No adapters, {clients} at a time, {sent} requests a side: gateway {sent / ours.sum():.2f}/s, "
            f"bare {sent / theirs.sum():.2f}/s: {ratio:.3f}, standard error {error:.3f}"
        )


async def connect_and_measure(server: LaunchedServer, options: argparse.Namespace) -> None:
    log = server.log.read_text()
    engine_port = re.findall(r"Starting: vllm .* --port (\d+)", log)[0]
    print(*re.findall(r"Warm-up took [\d.]+ s", log))
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=600)
    async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout()) as session:
        gateway = Target(session, f"{server.url}/invocations", options.model, options.size, options.steps)
        bare = replace(gateway, url=f"http://127.0.0.1:{engine_port}{ROUTE}")
        for part, measure in (("adapters", with_adapters), ("plain", without_adapters)):
            if options.only in (None, part):
                await measure(gateway, bare, options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=lambda path: Path(path).resolve())
    parser.add_argument("--only", choices=["adapters", "plain"])
    parser.add_argument("--size", default="512x512")
    parser.add_argument("--first-size", default="640x512", help="of the first request; one that warm-up does not use")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--loop-requests", type=int, default=96)
    parser.add_argument("--plain-steps", type=int, default=2, help="without adapters; few, so that overhead shows")
    parser.add_argument("--plain-seconds", type=float, default=600, help="for the comparisons without adapters")
    parser.add_argument("--log", type=Path, default=Path(tempfile.gettempdir(), "omni-sm-benchmark.log"))
    options = parser.parse_args()
    settings = {"SM_VLLM_MODEL": str(options.model), "SM_VLLM_ENABLE_LORA": "true", "SM_VLLM_MAX_NUM_SEQS": "8"}
    with LaunchedServer(settings, options.log) as server:
        server.wait_until_ready()
        asyncio.run(connect_and_measure(server, options))


if __name__ == "__main__":
    main()
