"""The plugin's tier: the real engine's worker on the CPU, inside the test's own process."""

import functools
import os

import pytest

from omni_sm_serve import logs
from omni_sm_serve.settings import CPU_ENVIRONMENT
from tests.support.cache import Models, copy_zoo

os.environ.update(CPU_ENVIRONMENT, OMNI_SM_CPU="true", OMNI_SM_FUSE_LORA="true")


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    """MODEL/adapters/ and MODEL/changes/ for each model."""
    return copy_zoo(tmp_path_factory.mktemp("cached")) / "zoo"


@pytest.fixture(scope="session")
def models(zoo):
    """`models / name` is the folder of any tiny model."""
    return Models(zoo.parent / "models")


@pytest.fixture(scope="session")
def adapter(zoo):
    """`adapter(model, case)` is its folder or its file."""

    def adapter(model, case):
        folder = zoo / model / "adapters" / case
        return folder if folder.exists() else folder.with_suffix(".safetensors")

    return adapter


@pytest.fixture(scope="session")
def worker(models, zoo):
    """`worker(model)` is shared, so each test meets whatever the tests before it have left."""
    from tests.support.worker import Worker

    return functools.cache(lambda model, **options: Worker(models / model, **options))


@pytest.fixture
def merged(models, zoo, tmp_path):
    """`merged(model, (case, scale), ...)` is a worker with those changes in its checkpoint."""
    from tests.support.worker import Worker
    from tests.support.zoo import merge

    def merged(model, *scaled):
        changes = [(zoo / model / "changes" / f"{case}.safetensors", scale) for case, scale in scaled]
        merge(models / model, tmp_path / "merged", changes)
        return Worker(tmp_path / "merged")

    return merged


@pytest.fixture
def printed(capfd):
    """`printed()` is the output since its last call. A thread writes our lines, so it waits for that."""

    def printed():
        logs.output.flush()
        return capfd.readouterr().out

    printed()
    return printed
