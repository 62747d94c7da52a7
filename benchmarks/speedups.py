"""python -m benchmarks.speedups DIR [NAME ...]: sound and video from `serve`, against the bare engine.

DIR has the folders `audio`, `wan` and `vace` from benchmarks.full_size_model. Every request has a new prompt.
"""

import argparse
import collections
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
COMPARED_PROMPTS = 3
# So that videos are compared as they were before the encoder, which magnifies any difference in noise.
LOSSLESS = {"extra_params": json.dumps({"video_codec_options": {"preset": "ultrafast", "crf": "0"}})}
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


def compare_times(client: httpx.Client, name: str, case: Case, servers: dict[str, LaunchedServer]) -> None:
    """Prints each side's time. The sides take turns."""
    times: dict[str, list[float]] = {side: [] for side in servers if side != "float32"}
    for _ in range(2 + case.rounds):  # the first two compile and capture
        for side, own in times.items():
            own.append(render(client, servers[side], new_prompt(), case.fields)[0])
    seconds = {side: statistics.median(own[2:]) for side, own in times.items()}
    for side, own in seconds.items():
        print(
            f"{name}, {case.what}, {side}: {own:.3f} s, {seconds['bare'] / own:.2f} times as fast as bare", flush=True
        )


def compare_results(client: httpx.Client, name: str, case: Case, servers: dict[str, LaunchedServer]) -> None:
    """Prints how far each side's result is from the bare engine's, and from its result in float32.

    Random weights magnify rounding, so only the second says whether ours is as good as the bare engine's.
    """
    distances = collections.defaultdict(list)
    for _ in range(COMPARED_PROMPTS):
        prompt, fields = new_prompt(), case.fields | ({} if name == "audio" else LOSSLESS)
        results = {side: samples_of(render(client, server, prompt, fields)[1]) for side, server in servers.items()}
        for side, other in itertools.product(servers, ("bare", "float32")):
            if side not in (other, "float32"):
                distance = np.sqrt(np.mean((results[side] - results[other]) ** 2)) / results[other].std()
                distances[side, other].append(f"{distance:.1%}")
    for (side, other), own in distances.items():
        print(f"{name}, {side} differs from {other} by {', '.join(own)} of the spread", flush=True)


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
                "float32": sides.bare(model, logs / f"{name}.float32.log", ["--enforce-eager", "--dtype", "float32"]),
            }
            if name in options.eager:
                starts["eager"] = sides.bare(model, logs / f"{name}.eager.log", ["--enforce-eager"])
            running[name] = {side: stack.enter_context(start) for side, start in starts.items()}
        for server in (server for servers in running.values() for server in servers.values()):
            server.wait_until_ready()
        for name, servers in running.items():
            for case in CASES[name]:
                compare_times(client, name, case, servers)
            compare_results(client, name, CASES[name][0], servers)
            print(*OUR_NOTES.findall(servers["ours"].log.read_text()), sep="\n", flush=True)
            for server in servers.values():
                server.process.terminate()


if __name__ == "__main__":
    main()
