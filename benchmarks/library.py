"""python -m benchmarks.library MODEL_DIR: adapters from OMNI_SM_ADAPTERS, in moto's S3, on a real engine.

Each is a copy of the model's adapter `ink`. The peer is a second `serve` that has the same adapters in its artifact.
"""

import argparse
import contextlib
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import boto3
import httpx
from botocore.config import Config

from benchmarks import sides
from omni_sm_serve.engine.process import free_port
from omni_sm_serve.protocol import limits

ADAPTERS, ROOM, CALLERS = 200, 20, 8
BODY = {"prompt": "a fox", "size": "64x64", "num_inference_steps": 2}
_BUCKET = "adapters"


@contextlib.contextmanager
def moto() -> Iterator[Any]:
    """Runs moto in a process of its own, points this process and its children at it, and yields a client."""
    port = free_port()
    os.environ.update(AWS_ENDPOINT_URL_S3=f"http://127.0.0.1:{port}", AWS_EC2_METADATA_DISABLED="true")
    os.environ.update(AWS_ACCESS_KEY_ID="local", AWS_SECRET_ACCESS_KEY="local", AWS_DEFAULT_REGION="us-east-1")
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL) as process:
        try:
            client = boto3.client("s3", config=Config(retries={"max_attempts": 10}))
            client.create_bucket(Bucket=_BUCKET)
            yield client
        finally:
            process.kill()


def seconds_of(client: httpx.Client, url: str, adapter: str) -> float:
    began = time.perf_counter()
    client.post(f"{url}/v1/images/generations", json=BODY | {"lora": adapter}).raise_for_status()
    return time.perf_counter() - began


def measure(client: httpx.Client, ours: str, peer: str) -> None:
    names = [f"n{number}" for number in range(ADAPTERS)]
    rounds = [[seconds_of(client, url, name) for url in (ours, ours, peer)] for name in names[:ROOM]]
    first, later, local = map(statistics.median, zip(*rounds, strict=True))
    print(f"A first use: {first:.3f} s; a later one: {later:.3f} s; from the artifact: {local:.3f} s")
    spent = dict.fromkeys((ours, peer), 0.0)
    for url in (ours, peer, peer, ours):  # this order cancels drift
        random.shuffle(names)
        with ThreadPoolExecutor(CALLERS) as pool:
            began = time.perf_counter()
            list(pool.map(seconds_of, [client] * ADAPTERS, [url] * ADAPTERS, names))
            spent[url] += time.perf_counter() - began
    rates = [2 * ADAPTERS / spent[url] for url in (ours, peer)]
    print(f"{ADAPTERS} adapters with room for {ROOM}: {rates[0]:.2f}/s; from the artifact: {rates[1]:.2f}/s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=lambda path: Path(path).resolve())
    model = parser.parse_args().model
    files = {file.name: file.read_bytes() for file in (model / "adapters/ink").glob("adapter_*")}
    size = sum(map(len, files.values()))
    with contextlib.ExitStack() as stack:
        s3, scratch = stack.enter_context(moto()), Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for number in range(ADAPTERS):
            (folder := scratch / f"adapters/n{number}").mkdir(parents=True)
            for name, data in files.items():
                (folder / name).write_bytes(data)
                s3.put_object(Bucket=_BUCKET, Key=f"{folder.name}/{name}", Body=data)
        time.sleep(limits.ADAPTER_SETTLE_SECONDS)
        cache = {"OMNI_SM_ADAPTERS": f"s3://{_BUCKET}", "OMNI_SM_ADAPTER_CACHE_GB": str((ROOM + 0.5) * size / 2**30)}
        artifact = {"OMNI_SM_MODEL_DIR": str(scratch), "SM_VLLM_ENABLE_LORA": "true"}
        ours = stack.enter_context(sides.ours(model, scratch / "ours.log", **cache))
        peer = stack.enter_context(sides.ours(model, scratch / "peer.log", **artifact))
        for server in (ours, peer):
            server.wait_until_ready()
        print(f"Each adapter has {size:,} bytes.")
        measure(stack.enter_context(httpx.Client(timeout=600, trust_env=False)), ours.url, peer.url)


if __name__ == "__main__":
    main()
