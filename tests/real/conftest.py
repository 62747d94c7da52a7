"""Tests against vLLM-Omni on the CPU with tiny models. Each model starts once, and stops after its last test."""

from pathlib import Path

import pytest

from omni_sm_serve import tiny
from omni_sm_serve.serve.child import LaunchedServer
from tests.support.cache import Models, copy_models
from tests.support.files import OWN_HOST
from tests.support.servers import Client
from tests.support.tiers import DEFAULT_MODELS, models_of

HOOKS = "tests.support.engine_hooks"
ENGINES = pytest.StashKey()
# Some tests wait for the engine's own INFO lines.
ALL_LINES = {"VLLM_LOGGING_LEVEL": "INFO"}
SPECIAL = {
    "video": ALL_LINES,
    "image": {"SM_VLLM_MAX_NUM_SEQS": "8", "SM_VLLM_MIDDLEWARE": f"{HOOKS}.DumpRoutes"},
    **{name: {"SM_VLLM_ENABLE_LORA": "true"} for name in ("tts-base", "omni", "bagel")},
    "tts": {"SM_VLLM_ENABLE_LORA": "true", "OMNI_SM_VOICE_ALIASES": "alloy=ryan,ash=ryan", **ALL_LINES},
    "edit": OWN_HOST,
    "text": {"OMNI_SM_MAX_CONCURRENCY": "2"},
}


class SharedEngines:
    """`served(name)` gives a client of the shared `serve` for that model; `client.server` is the process."""

    def __init__(self, launch, tier):
        self._launch, self._tier = launch, tier
        self._clients = {}

    def __call__(self, name):
        if self._tier == "default" and name not in DEFAULT_MODELS:
            pytest.skip(f"it runs in the tier ci; mark it with @pytest.mark.model({name!r})")
        if name not in self._clients:
            server = self._launch(name, **SPECIAL.get(name, {}))
            self._clients[name] = Client(server.url)
            self._clients[name].server = server
            server.wait_until_ready(550)
        client = self._clients[name]
        assert client.server.process.poll() is None, f"The shared {name} has exited: {client.server.last_message()}"
        return client

    def stop_all_but(self, names):
        for name in self._clients.keys() - names:
            client = self._clients.pop(name)
            client.close()
            client.server.stop()


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Groups the tests by model, so that few engines are up at once: each takes a fifth of a core even while idle."""

    def position(item):
        ends_its_engine = item.get_closest_marker("ends_engine") is not None
        return [tiny.NAMES.index(name) for name in models_of(item)], ends_its_engine

    items.sort(key=position)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item):
    try:
        return (yield)
    finally:
        if engines := item.session.stash.get(ENGINES, None):
            later = item.session.items[item.session.items.index(item) + 1 :]
            engines.stop_all_but({name for test in later for name in models_of(test)})


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """`models / name` is the folder of any tiny model."""
    return Models(copy_models(tmp_path_factory.mktemp("models")))


@pytest.fixture(scope="session")
def start_process(models, tmp_path_factory):
    """Like `launch`, but with no effect on the test's tier. It is for a process that loads no model."""

    def start_process(name, options=None, **variables):
        scratch = tmp_path_factory.mktemp(name)
        settings = {
            **tiny.environment(models / name),
            "PYTHONPATH": str(Path(__file__).parents[2]),
            "SPEAKER_SAMPLES_DIR": str(scratch / "voices"),
            "TEST_ROUTES_FILE": str(scratch / "routes.json"),
            **variables,
        }
        return LaunchedServer(settings, scratch / "serve.log", **(options or {}))

    return start_process


@pytest.fixture(scope="session")
def launch(start_process):
    """`launch(name, **variables)` starts a new `serve` and does not wait for it. Use the result in `with`."""
    return start_process


@pytest.fixture(scope="session")
def served(start_process, request):
    engines = request.session.stash[ENGINES] = SharedEngines(start_process, request.config.getoption("--tier"))
    yield engines
    engines.stop_all_but(set())
