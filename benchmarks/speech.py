"""python -m benchmarks.speech MODEL_DIR [PART ...]: speech from `serve`, against the bare engine in its own process.

MODEL_DIR holds a Qwen3-TTS CustomVoice model that does not stop by itself, so that every reply has the same length.
"""

import argparse
import asyncio
import itertools
import random
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import numpy as np

from omni_sm_serve.engine.process import free_port
from omni_sm_serve.serve.child import LaunchedServer

ROUTE = "/v1/audio/speech"
FRAMES = 75  # 6 s
BYTES_A_SECOND = 48_000
GAP_SECONDS = 0.005
NUMBERS = itertools.count()


@dataclass(frozen=True)
class Reply:
    first_audio: float
    # The longest that a player would run dry if it started with the first audio.
    gap: float
    audio_seconds: float
    seconds: float


@dataclass(frozen=True)
class Side:
    session: aiohttp.ClientSession
    url: str

    async def speak(self, *, after: float = 0, stream: bool = True, **fields: object) -> Reply:
        await asyncio.sleep(after)
        body = {"input": f"Sentence number {next(NUMBERS)} is read aloud.", "voice": "ryan", "max_new_tokens": FRAMES}
        body |= {"response_format": "pcm", **({"stream": True, "stream_format": "audio"} if stream else {}), **fields}
        headers = {"X-Amzn-SageMaker-Custom-Attributes": f"route={ROUTE}"}
        started, first, gap, heard = time.perf_counter(), 0.0, 0.0, 0.0
        async with self.session.post(self.url, json=body, headers=headers, raise_for_status=True) as reply:
            async for chunk in reply.content.iter_any():
                now = time.perf_counter() - started
                first = first or now
                gap = max(gap, now - first - heard)
                heard += len(chunk) / BYTES_A_SECOND
        return Reply(first, gap, heard, time.perf_counter() - started)

    async def burst(self) -> float:
        """Returns the median time to the first audio, for 16 callers at once."""
        replies = await asyncio.gather(*(self.speak() for _ in range(16)))
        return float(np.median([reply.first_audio for reply in replies]))

    async def arrivals(self, rate: int, seconds: int) -> list[Reply]:
        dice = random.Random(rate)  # both sides get the same arrivals
        return await asyncio.gather(*(self.speak(after=dice.uniform(0, seconds)) for _ in range(rate * seconds)))

    async def throughput(self, *, stream: bool) -> float:
        """Returns the seconds of audio a second that 64 callers get, with three replies each."""

        async def caller() -> float:
            return sum([(await self.speak(stream=stream)).audio_seconds for _ in range(3)])

        started = time.perf_counter()
        return sum(await asyncio.gather(*(caller() for _ in range(64)))) / (time.perf_counter() - started)


def clean_start(replies: list[Reply]) -> float:
    """Returns the p95 of the earliest moment from which a reply plays without a gap."""
    return float(np.percentile([reply.first_audio + reply.gap for reply in replies], 95))


def with_gaps(replies: list[Reply]) -> float:
    return float(np.mean([reply.gap > GAP_SECONDS for reply in replies]))


def report(what: str, ours: float, bare: float, more: str = "") -> None:
    print(f"{what}: {ours:.4g} against {bare:.4g}, {ours / bare:.2f}{more}", flush=True)


async def burst(ours: Side, bare: Side) -> None:
    """It has to come first, while the servers have had no callers."""
    for name, side in (("ours", ours), ("bare", bare)):
        first, *later = [await side.burst() for _ in range(4)]
        report(f"{name}, first audio of the first burst and of later ones, s", first, float(np.median(later)))


async def arrivals(ours: Side, bare: Side) -> None:
    for rate, seconds in ((2, 6), (10, 10), (16, 8)):
        own, theirs = await ours.arrivals(rate, seconds), await bare.arrivals(rate, seconds)
        gaps = f"; streams with a gap: {with_gaps(own):.0%} against {with_gaps(theirs):.0%}"
        report(f"{rate} a second, clean start p95, s", clean_start(own), clean_start(theirs), gaps)


async def throughput(ours: Side, bare: Side) -> None:
    for stream in (True, False):
        own, theirs = await ours.throughput(stream=stream), await bare.throughput(stream=stream)
        report(f"64 callers, {'streamed' if stream else 'whole'}, s of audio a second", own, theirs)


async def alone(ours: Side, bare: Side) -> None:
    own, theirs = [np.median([(await side.speak(stream=False)).seconds for _ in range(5)]) for side in (ours, bare)]
    report("one caller, whole, s", own, theirs)


PARTS = {part.__name__: part for part in (burst, arrivals, throughput, alone)}


async def compare(ours: str, bare: str, parts: list[str]) -> None:
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        for name, part in PARTS.items():
            if name in parts:
                await part(Side(session, ours), Side(session, bare))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=lambda path: Path(path).resolve())
    parser.add_argument("parts", nargs="*", choices=[*PARTS, []], metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--deploy-config", help="for both sides, instead of the file that the engine ships")
    parser.add_argument("--logs", type=Path, help="a folder in which to keep both logs")
    options = parser.parse_args()
    port, settings = free_port(), {"SM_VLLM_MODEL": str(options.model)}
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(options.model), "--omni"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--disable-uvicorn-access-log"]
    if options.deploy_config:
        settings["SM_VLLM_DEPLOY_CONFIG"] = options.deploy_config
        command += ["--deploy-config", options.deploy_config]
    bare_settings = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "3600"}

    with tempfile.TemporaryDirectory() as scratch:

        def own_caches(side: str) -> dict[str, str]:
            """Each side compiles for itself, or the first burst of one would warm up the other."""
            names = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "VLLM_CACHE_ROOT")
            return {name: f"{scratch}/{side}/{name}" for name in names}

        logs = options.logs or Path(scratch)
        with (
            LaunchedServer(settings | own_caches("ours"), logs / "serve.log") as server,
            LaunchedServer(bare_settings | own_caches("bare"), logs / "bare.log", port=port, command=command) as engine,
        ):
            server.wait_until_ready()
            engine.wait_until_ready()
            asyncio.run(compare(f"{server.url}/invocations", engine.url + ROUTE, options.parts or list(PARTS)))


if __name__ == "__main__":
    main()
