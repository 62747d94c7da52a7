"""python -m benchmarks.speech MODEL_DIR [PART ...]: speech from `serve`, against the bare engine in its own process.

MODEL_DIR holds a Qwen3-TTS CustomVoice model. Its talker is told when to stop, so that random weights will do.
"""

import argparse
import asyncio
import functools
import itertools
import json
import random
import tempfile
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

import aiohttp
import numpy as np
import yaml

from benchmarks import sides

ROUTE = "/v1/audio/speech"
FRAMES = 75  # 6 s
BYTES_A_SECOND = 48_000
# 96 s, which a voice fills with 1,440 letters, and which `serve` splits into 8 pieces.
CHAPTER_FRAMES, CHAPTER_PIECES = 1200, 8
GAP_SECONDS = 0.005
SETTINGS = {"voice": "ryan", "max_new_tokens": FRAMES, "response_format": "pcm"}
NUMBERS = itertools.count()


@dataclass(frozen=True)
class Reply:
    first_audio: float
    # The longest that a player would run dry if it started with the first audio.
    gap: float
    audio_seconds: float
    seconds: float


async def listen(chunks: AsyncIterator[bytes], started: float) -> Reply:
    first, gap, heard = 0.0, 0.0, 0.0
    async for chunk in chunks:
        now = time.perf_counter() - started
        first = first or now
        gap = max(gap, now - first - heard)
        heard += len(chunk) / BYTES_A_SECOND
    return Reply(first, gap, heard, time.perf_counter() - started)


def sentence() -> str:
    return f"Sentence number {next(NUMBERS)} is read aloud."


@dataclass(frozen=True)
class Side:
    session: aiohttp.ClientSession
    origin: str
    path: str

    async def speak(self, *, after: float = 0, stream: bool = True, **fields: object) -> Reply:
        await asyncio.sleep(after)
        body = (
            SETTINGS | {"input": sentence()} | ({"stream": True, "stream_format": "audio"} if stream else {}) | fields
        )
        headers, started = {"X-Amzn-SageMaker-Custom-Attributes": f"route={ROUTE}"}, time.perf_counter()
        async with self.session.post(
            self.origin + self.path, json=body, headers=headers, raise_for_status=True
        ) as reply:
            return await listen(reply.content.iter_any(), started)

    async def speak_on_socket(self, *, after: float) -> Reply:
        async with self.session.ws_connect(f"{self.origin}{ROUTE}/stream") as socket:

            async def audio() -> AsyncIterator[bytes]:
                while isinstance(data := (await socket.receive()).data, bytes) or "session.done" not in data:
                    if isinstance(data, bytes):
                        yield data

            await socket.send_json({"type": "session.config", "stream_audio": True, **SETTINGS})
            await asyncio.sleep(after)
            started = time.perf_counter()
            await socket.send_json({"type": "input.text", "text": sentence()})
            await socket.send_json({"type": "input.done"})
            return await listen(audio(), started)

    async def connect(self, count: int) -> None:
        """Opens connections, as SageMaker keeps its own open."""

        async def ping() -> None:
            async with self.session.get(f"{self.origin}/ping") as reply:
                await reply.read()

        await asyncio.gather(*(ping() for _ in range(count)))

    async def burst(self) -> float:
        """Returns the median time to the first audio, for 16 callers at once."""
        replies = await asyncio.gather(*(self.speak() for _ in range(16)))
        return float(np.median([reply.first_audio for reply in replies]))

    async def arrivals(self, rate: int, seconds: int, *, on_socket: bool) -> list[Reply]:
        speak = self.speak_on_socket if on_socket else self.speak
        dice = random.Random(rate)  # both sides get the same arrivals
        return await asyncio.gather(*(speak(after=dice.uniform(0, seconds)) for _ in range(rate * seconds)))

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
        await side.connect(16)
        first, *later = [await side.burst() for _ in range(4)]
        report(f"{name}, first audio of the first burst and of later ones, s", first, float(np.median(later)))


async def arrivals(ours: Side, bare: Side) -> None:
    for rate, seconds, on_socket in ((2, 6, False), (10, 10, False), (16, 8, False), (10, 8, True)):
        own, theirs = [await side.arrivals(rate, seconds, on_socket=on_socket) for side in (ours, bare)]
        gaps = f"; streams with a gap: {with_gaps(own):.0%} against {with_gaps(theirs):.0%}"
        what = f"{rate} a second{' on sockets' * on_socket}, clean start p95, s"
        report(what, clean_start(own), clean_start(theirs), gaps)


async def throughput(ours: Side, bare: Side) -> None:
    for stream in (True, False):
        own, theirs = await ours.throughput(stream=stream), await bare.throughput(stream=stream)
        report(f"64 callers, {'streamed' if stream else 'whole'}, s of audio a second", own, theirs)


async def alone(ours: Side, bare: Side) -> None:
    own, theirs = [np.median([(await side.speak(stream=False)).seconds for _ in range(5)]) for side in (ours, bare)]
    report("one caller, whole, s", own, theirs)


async def chapter(ours: Side, bare: Side) -> None:
    async def read(side: Side) -> Reply:
        text = " ".join(f"{sentence()[:-1]:x<179}." for _ in range(CHAPTER_PIECES))
        return await side.speak(stream=False, input=text, max_new_tokens=None)

    own, theirs = await read(ours), await read(bare)
    lengths = f"; s of audio: {own.audio_seconds:.1f} against {theirs.audio_seconds:.1f}"
    report("a long text, whole, s", own.seconds, theirs.seconds, lengths)


PARTS = {part.__name__: part for part in (burst, chapter, throughput, arrivals, alone)}


async def compare(ours: str, bare: str, parts: list[str]) -> None:
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        for name, part in PARTS.items():
            if name in parts:
                await part(Side(session, ours, "/invocations"), Side(session, bare, ROUTE))


def write_deploy_file(path: Path, model: Path, base: str | None, frames: int) -> str:
    """Writes a deploy file with which the talker stops after `frames`, unless a request's own limit is lower."""
    stop = json.loads((model / "config.json").read_text())["talker_config"]["codec_eos_token_id"]
    deploy = yaml.safe_load(Path(base).read_text()) if base else {"stages": [{"stage_id": 0}]}
    deploy.setdefault("base_config", str(files("vllm_omni") / "deploy/qwen3_tts.yaml"))
    sampling = deploy["stages"][0].setdefault("default_sampling_params", {})
    sampling |= {"min_tokens": frames, "max_tokens": 4096, "logit_bias": {stop: 100}}
    path.write_text(yaml.safe_dump(deploy))
    return str(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=lambda path: Path(path).resolve())
    parser.add_argument("parts", nargs="*", choices=[*PARTS, []], metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--deploy-config", help="for both sides, on top of the file that the engine ships")
    parser.add_argument("--logs", type=Path, help="a folder in which to keep both logs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        model, logs = options.model, options.logs or Path(scratch)
        deploy = functools.partial(write_deploy_file, model=model, base=options.deploy_config)
        own_file = deploy(Path(scratch, "ours.yaml"), frames=CHAPTER_FRAMES // CHAPTER_PIECES)
        flags = ["--deploy-config", deploy(Path(scratch, "bare.yaml"), frames=CHAPTER_FRAMES)]
        with (
            sides.ours(model, logs / "serve.log", SM_VLLM_DEPLOY_CONFIG=own_file) as server,
            sides.bare(model, logs / "bare.log", [*flags, "--disable-uvicorn-access-log"]) as engine,
        ):
            server.wait_until_ready()
            engine.wait_until_ready()
            asyncio.run(compare(server.url, engine.url, options.parts or list(PARTS)))


if __name__ == "__main__":
    main()
