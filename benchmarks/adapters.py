"""python -m benchmarks.adapters MODEL_DIR: `serve` against the bare engine, on an image model with adapters.

"Bare" is `vllm serve --omni` in a process of its own, with the same flags and nothing of ours. "Base" is that engine
before it has loaded any adapter, since its first one slows every later request. So those comparisons come first.
"""

import argparse
import asyncio
import itertools
import re
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import aiohttp
import numpy as np

from benchmarks import sides
from benchmarks.graphs import check_replays, measure_busy_share, measure_stop
from benchmarks.images import ROUTE, Target, check_own_adapter
from omni_sm_serve.serve.child import LaunchedServer

BURST = 32
_UNTIMED_BURSTS = 4
_OUR_NOTES = re.compile(r'(?:Adapters are|Keeping|Warm-up took|[\w ]*CUDA graph)[^"]+')


def adapters_in(model: Path, folder: str) -> list[str]:
    return sorted(str(path.relative_to(model)) for path in model.glob(f"{folder}/*"))


async def against_base(gateway: Target, bare: Target, adapters: list[str], rounds: int) -> float:
    """Returns the base's time. The cases take turns, which cancels drift."""
    turns = itertools.cycle(adapters)
    for target in (bare, gateway, bare, gateway):  # a new size may compile, and be captured
        await target.image(None)
    seconds: dict[str, list[float]] = {"base": [], "no adapter": [], "an adapter": [], "another adapter": []}
    for _ in range(rounds):
        # Each timed request follows one to the same server, so that none pays for waking it.
        await bare.image(None)
        seconds["base"].append((await bare.image(None)).seconds)
        await gateway.image(None)
        seconds["no adapter"].append((await gateway.image(None)).seconds)
        await gateway.image(next(turns))
        adapter = next(turns)
        seconds["another adapter"].append((await gateway.image(adapter)).seconds)
        seconds["an adapter"].append((await gateway.image(adapter)).seconds)
    base = seconds.pop("base")
    print(f"{gateway.size}, {gateway.steps} steps, medians of {rounds}: base {statistics.median(base):.3f} s")
    for case, own in seconds.items():
        low, ratio, high = np.percentile(np.divide(own, base), [25, 50, 75])
        print(f"  {case}: {statistics.median(own):.3f} s, {ratio:.3f}x (quartiles {low:.3f} and {high:.3f})")
    return statistics.median(base)


async def with_adapters(gateway: Target, bare: Target, options: argparse.Namespace) -> None:
    adapters = adapters_in(options.model, "adapters")
    base = await against_base(gateway, bare, adapters, options.rounds)
    large = (replace(target, size=options.large_size, steps=options.large_steps) for target in (gateway, bare))
    await against_base(*large, adapters, options.large_rounds)
    if (options.model / "newcomer").exists():
        first = (await gateway.image("newcomer")).seconds
        print(f"First request for an adapter with new layers and a higher rank: {first:.2f} s, {first - base:+.2f} s")

    solo = {name: (await gateway.image(name)).pixels() for name in [None, *adapters]}
    interleaved = [adapters[index % len(adapters)] for index in range(BURST)]
    # How a burst splits into batches varies, and each size of batch gets its graph when it has come twice.
    cold, *_ = [(await gateway.burst(interleaved))[0] for _ in range(_UNTIMED_BURSTS)]
    ours, results = sorted([await gateway.burst(interleaved) for _ in range(3)], key=lambda burst: burst[0])[1]
    print(f"Burst of {BURST} over {len(adapters)} adapters: gateway {ours:.2f} s (the first time {cold:.2f} s)")
    check_own_adapter(results, solo)
    await bare.burst(interleaved[: len(adapters)])  # its compilation does not count
    theirs, results = await bare.burst(interleaved)
    print(f"  bare {theirs:.2f} s: {theirs / ours:.2f}x its throughput")
    check_own_adapter(results, solo)
    if crowd := adapters_in(options.model, "crowd"):
        cold, ours, theirs = [(await target.burst(crowd))[0] for target in (gateway, gateway, bare)]
        print(f"Burst over {len(crowd)} adapters, one request each: gateway {ours:.2f} s (the first time {cold:.2f} s)")
        print(f"  bare {theirs:.2f} s: {theirs / ours:.2f}x its throughput")


async def with_graphs(gateway: Target, bare: Target, options: argparse.Namespace) -> None:
    large = replace(gateway, size=options.large_size, steps=options.large_steps)
    await measure_stop(large)
    await measure_busy_share(large, options.busy_requests)


async def without_adapters(gateway: Target, bare: Target, options: argparse.Namespace) -> None:
    """How 8 clients split into batches is a race inside the engine, so only many short rounds give a ratio."""
    gateway, bare = (replace(target, steps=options.plain_steps) for target in (gateway, bare))
    for target in (gateway, bare):
        await target.loop(8, [None] * 16)  # opens the connections
    for clients, requests, seconds in [(1, 1, options.plain_seconds / 3), (8, 24, options.plain_seconds * 2 / 3)]:
        rounds: list[tuple[float, float]] = []
        end = time.monotonic() + seconds
        while len(rounds) < 10 or time.monotonic() < end:
            # This order cancels drift.
            took = [(await target.loop(clients, [None] * requests))[0] for target in (gateway, bare, bare, gateway)]
            rounds.append((took[0] + took[3], took[1] + took[2]))
        ours, theirs = np.transpose(rounds)
        ratio, sent = theirs.sum() / ours.sum(), 2 * requests * len(rounds)
        error = np.std(theirs - ratio * ours, ddof=1) / np.sqrt(len(rounds)) / ours.mean()
        print(
            f"No adapters, {clients} at a time, {sent} requests a side: gateway {sent / ours.sum():.2f}/s, "
            f"bare {sent / theirs.sum():.2f}/s: {ratio:.3f}, standard error {error:.3f}"
        )


async def measure(server: LaunchedServer, engine: LaunchedServer, options: argparse.Namespace) -> None:
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=600)
    async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout()) as session:
        gateway = Target(session, f"{server.url}/invocations", options.model, options.size, options.steps)
        bare = replace(gateway, url=f"{engine.url}{ROUTE}")
        await asyncio.to_thread(engine.wait_until_ready)
        # The bare engine compiles its first batch too, as it would in service, and as ours does in its warm-up.
        await replace(bare, steps=2).loop(8, [None] * 8)
        await asyncio.to_thread(server.wait_until_ready)
        try:
            if "graphs" in options.only:  # first, as the graphs of large batches can use up the budget
                await check_replays(gateway, adapters_in(options.model, "adapters"), options.log)
            for part, compare in (("plain", without_adapters), ("adapters", with_adapters), ("graphs", with_graphs)):
                if part in options.only:
                    await compare(gateway, bare, options)
        finally:
            print(*_OUR_NOTES.findall(server.log.read_text()), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=lambda path: Path(path).resolve())
    parser.add_argument("--only", nargs="+", choices=["plain", "adapters", "graphs"], default=["plain", "adapters"])
    parser.add_argument("--batch", type=int, default=8, help="--max-num-seqs; 1 for a model that cannot batch")
    parser.add_argument("--size", default="512x512")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--large-size", default="1024x1024")
    parser.add_argument("--large-steps", type=int, default=28)
    parser.add_argument("--large-rounds", type=int, default=5)
    parser.add_argument("--busy-requests", type=int, default=32, help="for the share of time that the GPU is busy")
    parser.add_argument("--plain-steps", type=int, default=2, help="without adapters; few, so that overhead shows")
    parser.add_argument("--plain-seconds", type=float, default=600, help="for the comparisons without adapters")
    parser.add_argument("--log", type=Path, default=Path(tempfile.gettempdir(), "omni-sm-benchmark.log"))
    options = parser.parse_args()
    model, batch = options.model, str(options.batch)
    with (
        sides.ours(model, options.log, SM_VLLM_ENABLE_LORA="true", SM_VLLM_MAX_NUM_SEQS=batch) as server,
        sides.bare(model, options.log.with_suffix(".bare.log"), ["--max-num-seqs", batch]) as engine,
    ):
        asyncio.run(measure(server, engine, options))


if __name__ == "__main__":
    main()
