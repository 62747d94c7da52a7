"""python -m benchmarks.cold_start MODEL_DIR: from launch to ready, with an empty store and on the next instance.

Each instance has an empty home and temporary folder, so that only the store leads from one to the other. A start that
does not count comes first, and leaves the packages, their bytecode and the weights in the file cache for all.
"""

import argparse
import asyncio
import os
import re
import shutil
import statistics
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

import aiohttp
import numpy as np

from benchmarks.images import Result, Target
from omni_sm_serve.engine.compile_cache import CACHES
from omni_sm_serve.serve.child import LaunchedServer

_CACHE_NOTE = re.compile(r'(?:Stored|Restored) the compile cache[^"]+|The compile cache could not[^"]+')
_WARM_UP = re.compile(r"Warm-up took ([\d.]+) s")
_STORING_SECONDS = 20


@dataclass
class Start:
    seconds: float
    note: str
    image: Result


async def first_requests(url: str, options: argparse.Namespace) -> tuple[Result, float]:
    """One alone, and then a burst. An instance that has only put its compiling off would pay here."""
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as session:
        target = Target(session, f"{url}/invocations", options.model, options.size, options.steps)
        return await target.image(None), (await replace(target, seed=8).loop(8, [None] * 8))[0]


def note_on_cache(log: Path) -> str:
    """The first instance stores it once it is ready."""
    for _ in range(_STORING_SECONDS):
        if note := _CACHE_NOTE.search(log.read_text()):
            return note[0]
        time.sleep(1)
    return "Nothing was stored."


def start(name: str, scratch: Path, store: str, options: argparse.Namespace) -> Start:
    machine = scratch / "machine"
    shutil.rmtree(machine, ignore_errors=True)
    machine.mkdir()
    settings = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "TMPDIR"), str(machine))
    settings |= {"SM_VLLM_MODEL": str(options.model), "OMNI_SM_STORE": str(scratch / store)}
    settings |= {"SM_VLLM_ENABLE_LORA": "true", "SM_VLLM_MAX_NUM_SEQS": str(options.batch)}
    launched = time.perf_counter()
    with LaunchedServer(settings, options.logs / f"omni-sm-{name}.log") as server:
        server.wait_until_ready()
        seconds = time.perf_counter() - launched
        note = note_on_cache(server.log)
        image, burst = asyncio.run(first_requests(server.url, options))
    warm_up = _WARM_UP.findall(server.log.read_text())[0]
    print(f"{name}: ready in {seconds:.1f} s, {warm_up} of them warm-up. {note}")
    print(f"  then one request {image.seconds:.2f} s, and eight at once {burst:.2f} s", flush=True)
    return Start(seconds, note, image)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=lambda path: Path(path).resolve())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batch", type=int, default=8, help="--max-num-seqs; 1 for a model that cannot batch")
    parser.add_argument("--size", default="512x512")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--logs", type=Path, default=Path(tempfile.gettempdir()), help="a folder")
    options = parser.parse_args()
    for variable in CACHES:  # or all instances would share that cache
        os.environ.pop(variable, None)
    ratios = []
    with tempfile.TemporaryDirectory() as scratch:
        start("uncounted", Path(scratch), "uncounted", options)
        for number in map(str, range(1, options.rounds + 1)):
            first, second = (start(f"{turn}-{number}", Path(scratch), number, options) for turn in ("first", "second"))
            if not (first.note.startswith("Stored") and second.note.startswith("Restored")):
                raise SystemExit("No cache went from the first instance to the second. Does the engine compile?")
            ratios.append(second.seconds / first.seconds)
            difference = np.abs(first.image.pixels() - second.image.pixels()).max()
            print(f"Round {number}: {ratios[-1]:.3f}x. The images differ by at most {difference:g} of 255.", flush=True)
    print(f"Second over first, median of {len(ratios)}: {statistics.median(ratios):.3f}x")


if __name__ == "__main__":
    main()
