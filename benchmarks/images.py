"""Asking a server for images, and checking that each is its own adapter's."""

import asyncio
import base64
import io
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import numpy as np
from PIL import Image

ROUTE = "/v1/images/generations"
GAP_SECONDS = 0.005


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
    prompt: str = "a fox"
    seed: int = 7

    async def image(self, adapter: str | None) -> Result:
        """`adapter` is a path inside the model's directory."""
        body = {"prompt": self.prompt, "size": self.size, "num_inference_steps": self.steps, "seed": self.seed}
        if adapter:  # the engine's own form, which both sides take
            body["lora"] = {"name": adapter, "path": str(self.model / adapter)}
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

    async def loop(self, clients: int, adapters: Iterable[str | None]) -> tuple[float, list[Result]]:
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
