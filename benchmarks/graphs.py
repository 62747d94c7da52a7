"""The part `graphs` of benchmarks.adapters: are replayed images right, and how busy do they keep the GPU?"""

import itertools
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.images import Target

_PROMPTS = ("a fox", "an old map of a harbour town, drawn in brown ink", "rain")
# None has as many tokens as another, or as a size that the benchmark used before.
_SIZES = ((640, 384), (512, 256), (768, 384), (320, 256), (576, 448))
_CALLERS = 8


async def check_replays(gateway: Target, adapters: list[str], log: Path) -> None:
    """The first render of a size runs plainly. Its graph is then captured from other inputs, and must repeat it."""
    turns = itertools.cycle([None, *adapters])
    distances, graphs_before = [], _graphs_in(log)
    for seed, (width, height) in enumerate(_SIZES):
        case = replace(gateway, size=f"{width}x{height}", seed=seed, prompt=_PROMPTS[seed % len(_PROMPTS)])
        adapter = next(turns)
        plain = await case.image(adapter)
        # For FLUX.2, a size on its side differs in nothing but positions, and shares the graph.
        for size in (f"{height}x{width}", case.size, case.size):
            await replace(case, size=size, seed=100 + seed, prompt="a lighthouse").image(next(turns))
        replayed = await case.image(adapter)
        distances.append(float(np.abs(replayed.pixels() - plain.pixels()).max()))
    if not (captured := _graphs_in(log) - graphs_before):
        raise SystemExit("No graph was captured, so no replay was checked. The log has the reason.")
    print(f"Replayed against plain at {captured} sizes: a pixel value differs by at most {max(distances):g}")
    if any(distances):
        raise SystemExit(f"A replayed image differs from the plain one: {distances}")


def _graphs_in(log: Path) -> int:
    return log.read_text().count("A CUDA graph for")


async def measure_busy_share(target: Target, requests: int) -> None:
    """As the driver sees it: the share of time in which a kernel was running."""
    await target.loop(_CALLERS, [None] * _CALLERS)
    with _sampler() as sampler:
        seconds, _ = await target.loop(_CALLERS, [None] * requests)
        sampler.terminate()
        busy = np.mean([int(sample) for sample in sampler.communicate()[0].split()])
    print(f"{target.size}, {_CALLERS} callers: {requests / seconds:.2f}/s, GPU busy {busy:.0f}% of the time")


def _sampler() -> subprocess.Popen[str]:
    command = ["nvidia-smi", "--id=0", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "--loop-ms=100"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
