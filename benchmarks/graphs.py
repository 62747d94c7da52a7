"""The part `graphs` of benchmarks.adapters: are replays right, how busy is the GPU, and how soon does a render stop?"""

import asyncio
import contextlib
import itertools
import math
import subprocess
from collections.abc import Iterator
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
    with _sampler() as whole, contextlib.ExitStack() as stack:
        turns = _Turns(requests, stack)
        seconds, _ = await target.loop(_CALLERS, turns)
        print(
            f"{target.size}, {_CALLERS} callers: {requests / seconds:.2f}/s, GPU busy {_mean(whole):.1f}% of the time, "
            f"and {turns.busy:.1f}% while all of them wait"
        )


class _Turns:
    """The requests of a loop. Samples the stretch in which all callers wait, without its start and its tail."""

    def __init__(self, count: int, stack: contextlib.ExitStack) -> None:
        self._count = count
        self._stack = stack
        self.busy = math.nan

    def __iter__(self) -> Iterator[None]:
        yield from [None] * _CALLERS
        sampler = self._stack.enter_context(_sampler())
        yield from [None] * (self._count - _CALLERS)
        self.busy = _mean(sampler)


def _mean(sampler: subprocess.Popen[str]) -> float:
    sampler.terminate()
    return float(np.mean([int(sample) for sample in sampler.communicate()[0].split()]))


def _sampler() -> subprocess.Popen[str]:
    command = ["nvidia-smi", "--id=0", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "--loop-ms=100"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


async def measure_stop(target: Target) -> None:
    """How long a short request takes behind a long render whose caller has just left, and whether it is unchanged."""
    short = replace(target, steps=4)
    *_, alone = [await short.image(None) for _ in range(3)]
    step = ((await replace(target, steps=24).image(None)).seconds - alone.seconds) / 20
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(replace(target, steps=200).image(None), 10 * step)
    after = await short.image(None)
    delay = after.seconds - alone.seconds
    print(f"Behind an abandoned render of 200 steps: {delay:+.3f} s, or {delay / step:.1f} steps of {step:.3f} s")
    if after.png != alone.png:
        raise SystemExit("The image after an abandoned render differs from the one before it.")
