"""python -m benchmarks.small_gpu MODEL_DIR: an image model with adapters, in the memory of a 24 GB GPU. Needs CUDA.

This process takes the rest of the GPU's memory, so the untouched weights of fused layers go to host memory.
"""

import argparse
import asyncio
import itertools
import re
import statistics
import tempfile
from dataclasses import replace
from pathlib import Path

import aiohttp
import torch

from benchmarks import sides
from benchmarks.adapters import adapters_in
from benchmarks.images import Target

FREE_BYTES = 22 * 2**30
# The size, the steps and the number of rounds.
CASES = (("512x512", 8, 12), ("1024x1024", 28, 4))
_OUR_NOTES = re.compile(r'(?:Keeping|[\w ]*CUDA graph)[^"]+')


async def measure(url: str, model: Path) -> None:
    adapters, prompts = itertools.cycle(adapters_in(model, "adapters")), (f"fox {n}" for n in itertools.count())
    async with aiohttp.ClientSession() as session:
        for size, steps, rounds in CASES:
            target = Target(session, url, model, size, steps)
            seconds: dict[str, list[float]] = {"another adapter": [], "the same adapter": []}
            for adapter in itertools.islice(adapters, 1 + rounds):  # the first round compiles and captures
                for own in seconds.values():
                    own.append((await replace(target, prompt=next(prompts)).image(adapter)).seconds)
            for case, own in seconds.items():
                print(f"{size}, {steps} steps, {case}: {statistics.median(own[1:]):.3f} s", flush=True)
    print(f"Still free: {torch.cuda.mem_get_info()[0] / 2**30:.1f} GiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=lambda path: Path(path).resolve())
    parser.add_argument("--log", type=Path, default=Path(tempfile.gettempdir(), "omni-sm-benchmark.log"))
    options = parser.parse_args()
    _taken = torch.empty(torch.cuda.mem_get_info()[0] - FREE_BYTES, dtype=torch.uint8, device="cuda")
    with sides.ours(options.model, options.log, SM_VLLM_ENABLE_LORA="true") as server:
        server.wait_until_ready()
        asyncio.run(measure(f"{server.url}/invocations", options.model))
    print(*_OUR_NOTES.findall(options.log.read_text()), sep="\n")


if __name__ == "__main__":
    main()
