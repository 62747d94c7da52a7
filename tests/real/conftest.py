"""The real tier: vLLM-Omni on the CPU with tiny models. Each model starts once, when a test first asks for it."""

import contextlib
import subprocess
import sys
from pathlib import Path

import pytest

from omni_sm_serve import tiny
from omni_sm_serve.engine_info import engine_version
from omni_sm_serve.serve.child import LaunchedServer
from tests.support.servers import Client

HOOKS = "tests.support.engine_hooks"
STOP = pytest.StashKey()
SPECIAL = {
    "image": {"SM_VLLM_MAX_NUM_SEQS": "8", "SM_VLLM_MIDDLEWARE": f"{HOOKS}.DumpRoutes"},
    **{name: {"SM_VLLM_ENABLE_LORA": "true"} for name in ("tts", "tts-base", "omni")},
    "text": {"OMNI_SM_MAX_CONCURRENCY": "2"},
}


def pytest_collection_modifyitems(items):
    """Tests with an engine of their own go first: each shared one takes a fifth of a core even while idle."""
    items.sort(key=lambda item: ("served" in item.fixturenames, not item.get_closest_marker("omni")))


def pytest_runtest_teardown(item, nextitem):
    if item.get_closest_marker("omni") and nextitem and not nextitem.get_closest_marker("omni"):
        item.session.stash.get(STOP, lambda name: None)("omni")


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """The folder of all tiny models."""
    assert engine_version(), "vLLM-Omni is not installed. scripts/test installs it."
    folder = tmp_path_factory.mktemp("models")
    subprocess.run([sys.executable, "-m", tiny.__name__, folder], check=True, capture_output=True)
    return folder


@pytest.fixture(scope="session")
def launch(models, tmp_path_factory):
    """`launch(name, **variables)` starts a new `serve` and does not wait for it. Use the result in `with`."""

    def launch(name, options=None, **variables):
        scratch = tmp_path_factory.mktemp(name)
        settings = {
            **tiny.environment(models / name),
            "PYTHONPATH": str(Path(__file__).parents[2]),
            "SPEAKER_SAMPLES_DIR": str(scratch / "voices"),
            "TEST_ROUTES_FILE": str(scratch / "routes.json"),
            **variables,
        }
        return LaunchedServer(settings, scratch / "serve.log", **(options or {}))

    return launch


@pytest.fixture(scope="session")
def served(launch, request):
    """`served(name)` gives a client of the shared `serve` for that model; `client.server` is the process."""
    clients = {}
    with contextlib.ExitStack() as stack:

        def served(name):
            if name not in clients:
                server = stack.enter_context(launch(name, **SPECIAL.get(name, {})))
                server.wait_until_ready(550)
                clients[name] = stack.enter_context(Client(server.url))
                clients[name].server = server
            return clients[name]

        served.stop = request.session.stash[STOP] = lambda name: name in clients and clients.pop(name).server.stop()
        yield served
