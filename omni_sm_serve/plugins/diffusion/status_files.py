"""Keeps a small status file for each request being rendered, which the API, the stage and its workers share.

They may be three processes, and the engine's own messages wait until a render is over.
"""

import atexit
import contextlib
import hashlib
import os
import re
import shutil
import struct
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

_FOLDER = "_OMNI_SM_RENDERS"
# The stage writes the first byte, and the workers what follows its process id.
_LAYOUT = struct.Struct("=?Q?Bd")
_ADVANCE = struct.Struct("=?Bd")


class RenderStatus(NamedTuple):
    cancelled: bool
    # The stage's process, which runs one batch at a time.
    pid: int
    # Whether this pipeline is known to report its steps.
    watched: bool
    percent: int
    advanced_at: float


def set_up() -> None:
    """Creates the folder. It must run in the first process, before that starts the others."""
    if not os.path.isdir(os.environ.get(_FOLDER, "")):
        os.environ[_FOLDER] = folder = tempfile.mkdtemp(prefix="renders-", dir=os.environ.get("VLLM_RPC_BASE_PATH"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)


def _path(request_id: str) -> Path:
    digest = hashlib.sha256(request_id.encode(errors="replace")).hexdigest()[:16]
    return Path(os.environ[_FOLDER], re.sub(r"\W", "-", request_id[:64], flags=re.ASCII) + digest)


def create(request_ids: Iterable[str], *, watched: bool) -> None:
    status = _LAYOUT.pack(*RenderStatus(False, os.getpid(), watched, 0, time.monotonic()))
    for request_id in request_ids:
        with contextlib.suppress(OSError):  # a full disk must not fail a render
            _path(request_id).write_bytes(status)


def remove(request_ids: Iterable[str]) -> None:
    for request_id in request_ids:
        _path(request_id).unlink(missing_ok=True)


def mark_cancelled(request_id: str) -> None:
    _write(request_id, b"\1", 0)


def advance(request_id: str, percent: int) -> None:
    _write(request_id, _ADVANCE.pack(True, percent, time.monotonic()), _LAYOUT.size - _ADVANCE.size)


def _write(request_id: str, data: bytes, offset: int) -> None:
    with contextlib.suppress(OSError), _path(request_id).open("r+b", buffering=0) as file:
        os.pwrite(file.fileno(), data, offset)


def read(request_id: str) -> RenderStatus | None:
    return _status_at(_path(request_id))


def statuses(prefix: str = "") -> Iterator[RenderStatus]:
    return filter(None, map(_status_at, Path(os.environ[_FOLDER]).glob(f"{prefix}*")))


def _status_at(path: Path) -> RenderStatus | None:
    try:
        return RenderStatus(*_LAYOUT.unpack(path.read_bytes()))
    except (OSError, struct.error):
        return None


def longest_stall() -> float:
    """Returns the most seconds that any batch has gone without a step.

    A batch counts by its latest request, as its requests may run one after another.
    """
    latest: dict[int, float] = {}
    for status in statuses():
        if status.watched and _is_alive(status.pid):  # the engine carries on without a replica that has died
            latest[status.pid] = max(status.advanced_at, latest.get(status.pid, 0))
    return time.monotonic() - min(latest.values()) if latest else 0.0


def _is_alive(pid: int) -> bool:
    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False
