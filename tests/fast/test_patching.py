"""How features are checked and applied, on a made-up engine."""

import sys
from dataclasses import replace
from types import ModuleType

import pytest

from omni_sm_serve import plugin_api
from omni_sm_serve.plugins import patching
from omni_sm_serve.plugins.feature import Feature, Patch
from tests.support.fake_vllm import serving
from tests.support.servers import wait_until

ENGINE = """
class Stage:
    def __init__(self):
        self.queue = []
    def run(self, prompt, *, seed=0):
        return [prompt]
    async def stop(self):
        pass

def first(run, stage, prompt):
    return [*run(stage, prompt), "first"]

def second(run, stage, prompt):
    return [*run(stage, prompt), "second"]
"""
RUN = Patch("toy:Stage.run", "(self, prompt, ..., seed)", "toy:first", "It is a test.")
FEATURE = Feature("one", plugin_api.STAGES_SWITCH, (RUN,), uses=(("toy:Stage", "queue stop"),))


@pytest.fixture
def install(monkeypatch):
    """`install(feature, ...)` returns what the engine's function gives afterwards, and each feature's obstacle."""
    monkeypatch.setitem(sys.modules, "toy", toy := ModuleType("toy"))
    exec(ENGINE, vars(toy))
    monkeypatch.setattr(plugin_api, "statuses", {})
    monkeypatch.setattr(patching, "configure_logging", lambda: None)
    monkeypatch.setenv(plugin_api.STAGES_SWITCH, "true")

    def install(*features):
        monkeypatch.setattr(patching, "features", lambda: features)
        patching.install()
        return toy.Stage().run("own"), [status.obstacle for status in plugin_api.statuses.values()]

    return install


def test_later_feature_is_the_outer_wrapper(install):
    later = Feature("two", FEATURE.switch, (replace(RUN, wrapper="toy:second"),))
    assert install(FEATURE, later) == (["own", "first", "second"], [None, None])


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"target": "toy:Stage.walk"}, "no attribute 'walk'"),
        ({"target": "no_such_engine:Stage.run"}, "No module named"),
        ({"signature": "(self, prompt)"}, "it takes (self, prompt, seed)"),
        ({"signature": "(self, text, ...)"}, "it takes (self, prompt, seed)"),
        ({"signature": "(self, ..., generator)"}, "it takes (self, prompt, seed)"),
        ({"signature": "async (self, ...)"}, "it takes (self, prompt, seed)"),
        ({"target": "toy:Stage.stop", "signature": "(self)"}, "it takes async (self)"),
        ({"wrapper": "toy:third"}, "no attribute 'third'"),
    ],
)
def test_one_patch_that_does_not_fit_keeps_all_of_its_feature_out(install, change, said):
    broken = replace(RUN, **change)
    result, (obstacle,) = install(replace(FEATURE, patches=(RUN, broken)))
    assert (result, broken.target in obstacle, said in obstacle) == (["own"], True, True)


def test_missing_attribute_keeps_out_a_feature_and_what_builds_on_it(install):
    later = Feature("two", FEATURE.switch, (RUN,), needs=("one",))
    result, obstacles = install(replace(FEATURE, uses=(("toy:Stage", "queue backlog"),)), later)
    assert (result, "it has no backlog" in obstacles[0], "'one'" in obstacles[1]) == (["own"], True, True)


def test_patch_for_a_mended_fault_is_neither_checked_nor_applied(install):
    mended = replace(RUN, target="toy:Stage.gone", is_needed=lambda: False)
    assert install(replace(FEATURE, patches=(mended,))) == (["own"], [None])
    assert not plugin_api.statuses["one"].is_needed


def test_feature_is_left_out_without_its_setting_or_outside_its_process(install):
    assert install(replace(FEATURE, switch=plugin_api.SWITCH), replace(FEATURE, in_api_only=True)) == (["own"], [])


def test_guards_are_missing_if_the_engine_has_not_loaded_the_plugin():
    assert "VLLM_PLUGINS" in plugin_api.missing_guards({"sd3"})[0]


IGNORES_ADAPTERS_IF_FUSED = """
import os, msgspec
from benchmarks import apps
way = "fused" if os.environ["OMNI_SM_FUSE_LORA"] == "true" else "engine"
profile = msgspec.json.decode(apps._OWN_REPLIES[apps.PROFILE_PATH])
apps._OWN_REPLIES[apps.PROFILE_PATH] = msgspec.json.encode(profile | {"lora_way": way})
"""


@pytest.mark.tier("ci")
def test_serve_starts_again_without_fusing_if_its_proof_fails(tmp_path):
    settings = {"SM_VLLM_ENABLE_LORA": "true", "OMNI_SM_WARMUP": ""}
    with (tmp_path / "log").open("w") as log, serving(tmp_path, log, IGNORES_ADAPTERS_IF_FUSED, **settings):
        wait_until(lambda: "left to the engine's own loader" in (tmp_path / "log").read_text())
    assert "An adapter had no effect" in (tmp_path / "log").read_text()
