"""The tiny models and the zoo of adapters are built once, and kept in .cache/ under a hash of what builds them."""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

from omni_sm_serve.engine_info import engine_version

ROOT = Path(__file__).parents[2]
CACHE = ROOT / ".cache"
_MODEL_SOURCES = ("omni_sm_serve/tiny/**/*.py", "constraints/*.txt", "tests/support/cache.py")


def copy_cached(name, sources, build, destination):
    """Copies what `build(folder)` writes to `destination`, which tests may then change.

    It builds only if one of the files `sources` has changed. An entry gets its name once it is complete, so an
    interrupted build is never used. The lock lets several runs share the cache.
    """
    digest = hashlib.sha256()
    for file in sorted(sources):
        digest.update(file.name.encode() + hashlib.sha256(file.read_bytes()).digest())
    versions = CACHE / name
    entry, draft = versions / digest.hexdigest()[:16], versions / "partial"
    CACHE.mkdir(exist_ok=True)
    with (CACHE / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not entry.exists():
            shutil.rmtree(versions, ignore_errors=True)
            draft.mkdir(parents=True)
            build(draft)
            draft.rename(entry)
        return shutil.copytree(entry, destination, dirs_exist_ok=True)


def copy_models(destination):
    """Puts each tiny model in `destination`/NAME."""
    return _copy_built("models", _MODEL_SOURCES, lambda folder: _run("omni_sm_serve.tiny", folder), destination)


def copy_zoo(destination):
    """Puts the zoo in `destination`/zoo, and the models that it was made for in `destination`/models."""

    def build(folder):
        _run("tests.support.zoo", copy_models(folder / "models"), folder / "zoo")

    return _copy_built("zoo", (*_MODEL_SOURCES, "tests/support/zoo.py"), build, destination)


def _copy_built(name, patterns, build, destination):
    assert engine_version(), "vLLM-Omni is not installed. scripts/test installs it."
    sources = [file for pattern in patterns for file in ROOT.glob(pattern)]
    return copy_cached(f"{name}-{engine_version()}", sources, build, destination)


def _run(module, *arguments):
    """Builds in a process of its own, which gives torch's memory back."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("OMNI_SM_")}
    command = [sys.executable, "-m", module, *arguments]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
