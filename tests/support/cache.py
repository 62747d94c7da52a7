"""The tiny models and the zoo of adapters are built once, and kept in .cache/ under a hash of what builds them."""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

from omni_sm_serve import tiny
from omni_sm_serve.engine_info import engine_version
from tests.support.tiers import CI_MODELS

ROOT = Path(__file__).parents[2]
CACHE = ROOT / ".cache"
# One process builds these, as starting it costs more than a model. Each of the others is built when a test asks for it.
_ALWAYS_BUILT = (*CI_MODELS, "video-pair")


class Models(os.PathLike):
    """A folder of tiny models, in which `models / name` adds a model that is not there yet."""

    def __init__(self, folder):
        self._folder = folder

    def __fspath__(self):
        return str(self._folder)

    __str__ = __fspath__

    def __truediv__(self, path):
        name = Path(path).parts[0]
        if name in tiny.NAMES and not (self._folder / name).exists():
            _copy_models(name, [name], self._folder)
        return self._folder / path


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
    """Puts the usual tiny models in `destination`/NAME."""
    return _copy_models("models", _ALWAYS_BUILT, destination)


def copy_zoo(destination):
    """Puts the zoo in `destination`/zoo, and the models that it was made for in `destination`/models."""

    def build(folder):
        _run("tests.support.zoo", copy_models(folder / "models"), folder / "zoo")

    return _copy_built("zoo", [*_sources(_ALWAYS_BUILT), ROOT / "tests/support/zoo.py"], build, destination)


def _copy_models(entry, names, destination):
    return _copy_built(entry, _sources(names), lambda folder: _run("omni_sm_serve.tiny", folder, *names), destination)


def _sources(names):
    """Returns the files that these models depend on, which leaves out the builders of those that are built apart."""
    modules = {name: recipe.builder.partition(":")[0] for name, recipe in tiny.RECIPES.items()}
    others = set(modules.values()) - {modules[name] for name in (*_ALWAYS_BUILT, *names)}
    builders = [file for file in ROOT.glob("omni_sm_serve/tiny/*.py") if file.stem not in others]
    return [*builders, *ROOT.glob("constraints/*.txt"), Path(__file__)]


def _copy_built(name, sources, build, destination):
    assert engine_version(), "vLLM-Omni is not installed. scripts/test installs it."
    return copy_cached(f"{name}-{engine_version()}", sources, build, destination)


def _run(module, *arguments):
    """Builds in a process of its own, which gives torch's memory back."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("OMNI_SM_")}
    command = [sys.executable, "-m", module, *arguments]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
