"""python -m benchmarks.speech MODEL_DIR: streamed speech from `serve`, against the bare engine in its own process.

MODEL_DIR holds a Qwen3-TTS CustomVoice model, and may hold its deploy.yaml.
"""

import argparse
import asyncio
import sys
import tempfile
import time
from pathlib import Path

import aiohttp
import numpy as np

from omni_sm_serve.engine.process import free_port
from omni_sm_serve.serve.child import LaunchedServer

ROUTE = "/v1/audio/speech"
BODY = {"input": "The next ferry leaves at half past nine.", "voice": "ryan", "seed": 1}
BODY |= {"max_new_tokens": 8}  # few, so that the gateway's share shows, and many rounds fit


async def first_audio(session: aiohttp.ClientSession, url: str) -> float:
    body, started = BODY | {"stream_format": "audio", "response_format": "pcm"}, time.perf_counter()
    async with session.post(url, json=body, headers={"X-Amzn-SageMaker-Custom-Attributes": f"route={ROUTE}"}) as reply:
        reply.raise_for_status()
        await reply.content.readexactly(2)
        seconds = time.perf_counter() - started
        await reply.read()
    return seconds


async def turn(session: aiohttp.ClientSession, url: str, streams: int) -> tuple[float, float]:
    """The mean time to first audio, and the time for all."""
    started = time.perf_counter()
    firsts = await asyncio.gather(*(first_audio(session, url) for _ in range(streams)))
    return float(np.mean(firsts)), time.perf_counter() - started


async def compare(ours: str, theirs: str, seconds: float) -> None:
    async with aiohttp.ClientSession() as session:
        for streams in (1, 16):
            for url in (ours, theirs):
                await turn(session, url, streams)
            rounds, end = [], time.monotonic() + seconds
            while time.monotonic() < end:  # this order cancels drift
                rounds.append([await turn(session, url, streams) for url in (ours, theirs, theirs, ours)])
            took = np.array(rounds)
            gateway, bare = took[:, [0, 3]].mean(axis=1), took[:, [1, 2]].mean(axis=1)
            for index, what in enumerate(("first audio", "all audio")):
                report(f"{streams} at a time, {what}", gateway[:, index], bare[:, index])


def report(what: str, gateway: np.ndarray, bare: np.ndarray) -> None:
    ratio = gateway.sum() / bare.sum()
    error = np.std(gateway - ratio * bare, ddof=1) / np.sqrt(len(bare)) / bare.mean()
    print(f"{what}, {len(bare)} rounds: {gateway.mean():.4f} s against {bare.mean():.4f} s, {ratio:.3f} ± {error:.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=lambda path: Path(path).resolve())
    parser.add_argument("--seconds", type=float, default=120, help="for each number of streams")
    options = parser.parse_args()
    port, deploy = free_port(), options.model / "deploy.yaml"
    settings = {"SM_VLLM_MODEL": str(options.model)}
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(options.model), "--omni"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--disable-uvicorn-access-log"]
    if deploy.exists():
        settings["SM_VLLM_DEPLOY_CONFIG"] = str(deploy)
        command += ["--deploy-config", str(deploy)]
    bare_settings = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "3600"}
    with (
        tempfile.TemporaryDirectory() as logs,
        LaunchedServer(settings, Path(logs, "serve.log")) as server,
        LaunchedServer(bare_settings, Path(logs, "bare.log"), port=port, command=command) as engine,
    ):
        server.wait_until_ready()
        engine.wait_until_ready()
        asyncio.run(compare(f"{server.url}/invocations", engine.url + ROUTE, options.seconds))


if __name__ == "__main__":
    main()
