"""Finds out which GPUs there are."""

import csv
import os
import subprocess
from typing import NamedTuple

_QUERY = ("nvidia-smi", "--query-gpu=index,name,memory.total,compute_cap,driver_version", "--format=csv,noheader")


class Gpu(NamedTuple):
    number: str
    name: str
    memory: str
    capability: float
    driver: str


def has_gpu() -> bool:
    """Returns whether NVIDIA's or AMD's driver offers this process a GPU, directly or through WSL."""
    return any(map(os.path.exists, ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")))


def visible_gpus() -> list[Gpu]:
    """Returns the GPUs. Raises what `subprocess.run` does, or ValueError for output that cannot be parsed."""
    reply = subprocess.run(_QUERY, capture_output=True, text=True, timeout=30, check=True).stdout
    rows = csv.reader(reply.strip().splitlines(), skipinitialspace=True)
    return [Gpu(number, name, memory, float(capability), driver) for number, name, memory, capability, driver in rows]
