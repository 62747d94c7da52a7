"""Lists the GPUs by asking nvidia-smi."""

import csv
import subprocess
from typing import NamedTuple

_QUERY = ("nvidia-smi", "--query-gpu=index,name,memory.total,compute_cap,driver_version", "--format=csv,noheader")


class Gpu(NamedTuple):
    number: str
    name: str
    memory: str
    capability: float
    driver: str


def visible_gpus() -> list[Gpu]:
    """Returns the GPUs. Raises what `subprocess.run` does, or ValueError for output that cannot be parsed."""
    reply = subprocess.run(_QUERY, capture_output=True, text=True, timeout=30, check=True).stdout
    rows = csv.reader(reply.strip().splitlines(), skipinitialspace=True)
    return [Gpu(number, name, memory, float(capability), driver) for number, name, memory, capability, driver in rows]
