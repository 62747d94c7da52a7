"""python -m benchmarks.speedups DIR [NAME ...]: sound and video from `serve`, against the bare engine.

DIR has the folders `audio`, `wan` and `vace` from benchmarks.full_size_model. Every request has a new prompt.
"""

import argparse
import contextlib
import io
import itertools
import json
import re
import statistics
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import av
import httpx
import numpy as np

from benchmarks import sides
from omni_sm_serve.serve.child import LaunchedServer

NUMBERS = itertools.count()
# So that videos are compared as they were before the encoder, which magnifies any difference in noise.
LOSSLESS = {"extra_params": json.dumps({"video_codec_options": {"preset": "ultrafast", "qp": "0"}})}
OUR_NOTES = re.compile(r'"message":"([^"]*(?:CUDA graph|Speed-ups)[^"]*)"')


@dataclass(frozen=True)
class Case:
    what: str
    fields: dict[str, object]
    rounds: int


SHORT = Case("17 frames of 480x320, 4 steps", {"size": "480x320", "num_frames": 17, "num_inference_steps": 4}, 9)
LONG = Case(
    "81 frames of 832x480, 4 steps", SHORT.fields | {"size": "832x480", "num_frames": 81, "guidance_scale": 1}, 3
)
CASES = {
    "audio": [Case("5 s, 50 steps", {"audio_length": 5.0, "num_inference_steps": 50, "guidance_scale": 7.0}, 9)],
    "wan": [SHORT, LONG],
    "vace": [SHORT],
}


def render(client: httpx.Client, server: LaunchedServer, prompt: str, fields: dict[str, object]) -> tuple[float, bytes]:
    fields, started = fields | {"seed": 42}, time.perf_counter()
    if "audio_length" in fields:
        reply = client.post(f"{server.url}/v1/audio/generate", json=fields | {"input": prompt})
    else:
        parts = {name: (None, str(value)) for name, value in (fields | {"prompt": prompt}).items()}
        reply = client.post(f"{server.url}/v1/videos/sync", files=parts)
    return time.perf_counter() - started, reply.raise_for_status().content


def new_prompt() -> str:
    number = next(NUMBERS)
    return f"a dog runs along a beach, {'far ' * (number % 7)}away, take {number}"


def samples_of(file: bytes) -> np.ndarray:
    with av.open(io.BytesIO(file)) as container:
        return np.concatenate([frame.to_ndarray().ravel() for frame in container.decode()]).astype(float)


def compare(client: httpx.Client, name: str, case: Case, servers: dict[str, LaunchedServer]) -> None:
    """Prints each side's time, and how far its result is from the bare engine's."""
    times: dict[str, list[float]] = {side: [] for side in servers}
    for _ in range(2 + case.rounds):  # the first two compile and capture
        for side, server in servers.items():
            times[side].append(render(client, server, new_prompt(), case.fields)[0])
    prompt, fields = new_prompt(), case.fields | ({} if name == "audio" else LOSSLESS)
    results = {side: samples_of(render(client, server, prompt, fields)[1]) for side, server in servers.items()}
    seconds = {side: statistics.median(own[2:]) for side, own in times.items()}
    for side in servers:
        distance = np.sqrt(np.mean((results[side] - results["bare"]) ** 2)) / results["bare"].std()
        speed = f"{seconds[side]:.3f} s, {seconds['bare'] / seconds[side]:.2f} times as fast as bare"
        print(f"{name}, {case.what}, {side}: {speed}; its result differs by {distance:.2%} of the spread", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dir", type=lambda path: Path(path).resolve())
    parser.add_argument("names", nargs="*", choices=[*CASES, []], metavar="NAME", help=", ".join(CASES))
    parser.add_argument("--eager", nargs="*", default=["audio"], help="also run these bare with --enforce-eager")
    parser.add_argument("--logs", type=Path, help="a folder in which to keep the logs")
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        logs = options.logs or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        client, running = stack.enter_context(httpx.Client(timeout=600, trust_env=False)), {}
        for name in options.names or CASES:
            model = options.dir / name
            starts = {
                "ours": sides.ours(model, logs / f"{name}.log"),
                "bare": sides.bare(model, logs / f"{name}.bare.log"),
            }
            if name in options.eager:
                starts["eager"] = sides.bare(model, logs / f"{name}.eager.log", ["--enforce-eager"])
            running[name] = {side: stack.enter_context(start) for side, start in starts.items()}
        for server in (server for servers in running.values() for server in servers.values()):
            server.wait_until_ready()
        for name, servers in running.items():
            for case in CASES[name]:
                compare(client, name, case, servers)
            print(*OUR_NOTES.findall(servers["ours"].log.read_text()), sep="\n", flush=True)
            for server in servers.values():
                server.process.terminate()


if __name__ == "__main__":
    main()
