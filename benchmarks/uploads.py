"""python -m benchmarks.uploads: the gateway's memory while 200 of the largest bodies arrive at once."""

import asyncio
import base64
import time
from collections import Counter
from collections.abc import AsyncIterator

import aiohttp

from benchmarks.apps import GATEWAY, noise_png, peak_bytes, running
from omni_sm_serve.protocol.limits import MIB, QUEUE_BODIES

UPLOADS, LIMIT_MB = 200, 10
_PIECE = MIB // 4


async def flood(url: str, *, declared: bool) -> Counter[int]:
    """Returns how often each status came."""
    image = base64.b64encode(noise_png(int(LIMIT_MB * MIB * 0.745)))
    body = memoryview(b'{"prompt": "a fox", "image_reference": {"image_url": "data:image/png;base64,%s"}}' % image)
    headers = {"content-type": "application/json"} | ({"content-length": str(len(body))} if declared else {})

    async def pieces() -> AsyncIterator[memoryview]:
        for start in range(0, len(body), _PIECE):
            yield body[start : start + _PIECE]
            await asyncio.sleep(0)  # so that all arrive side by side

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:

        async def upload() -> int:
            async with session.post(f"{url}/v1/videos/sync", data=pieces(), headers=headers) as response:
                return response.status

        return Counter(await asyncio.gather(*(upload() for _ in range(UPLOADS))))


def main() -> None:
    with running("benchmarks.apps:engine") as engine:
        for declared in (True, False):
            with running(GATEWAY, OMNI_SM_UPSTREAM=engine.url, OMNI_SM_MAX_BODY_MB=str(LIMIT_MB)) as gateway:
                before = gateway.process.memory_info().rss
                statuses = sum((asyncio.run(flood(gateway.url, declared=declared)) for _ in range(3)), Counter[int]())
                time.sleep(6)
                peak, after = peak_bytes(gateway.process.pid), gateway.process.memory_info().rss
            print(f"{'Declared' if declared else 'Chunked'}, against a bound of {QUEUE_BODIES * LIMIT_MB} MB")
            print(f"  statuses: {dict(statuses)}")
            print(f"  {before / MIB:.0f} MB before, {peak / MIB:.0f} at the peak, {after / MIB:.0f} at rest")


if __name__ == "__main__":
    main()
