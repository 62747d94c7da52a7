"""Starts `serve` and the bare engine on one model, each in a process of its own."""

import contextlib
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from omni_sm_serve.engine.process import free_port
from omni_sm_serve.serve.child import LaunchedServer

_WITHOUT_PLUGINS = {"OMNI_SM_FUSE_LORA": "false", "OMNI_SM_GUARD_STAGES": "false", "OMNI_SM_CUDA_GRAPHS": "off"}


@contextlib.contextmanager
def ours(model: Path, log: Path, **settings: str) -> Iterator[LaunchedServer]:
    with _own_caches() as caches, LaunchedServer({"SM_VLLM_MODEL": str(model)} | settings | caches, log) as server:
        yield server


@contextlib.contextmanager
def bare(model: Path, log: Path, flags: Sequence[str] = ()) -> Iterator[LaunchedServer]:
    port = free_port()
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(model), "--omni"]
    command += ["--host", "127.0.0.1", "--port", str(port), *flags]
    settings = _WITHOUT_PLUGINS | {"VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "3600", "VLLM_NO_USAGE_STATS": "1"}
    with _own_caches() as caches, LaunchedServer(settings | caches, log, port=port, command=command) as server:
        yield server


@contextlib.contextmanager
def _own_caches() -> Iterator[dict[str, str]]:
    """Yields settings with which a side compiles for itself, and does not warm up the other."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        yield {name: f"{folder}/{name}" for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "VLLM_CACHE_ROOT")}
