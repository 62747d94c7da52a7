"""Every declared feature against the installed engine, and against engines that have changed."""

import os
import subprocess
import sys

from omni_sm_serve import plugin_api
from omni_sm_serve.engine_info import engine_version
from omni_sm_serve.plugins import patching

NOT_NEEDED = {
    "0.28": set(),
    "0.30": {"stream aborts", "voice errors"},
    "0.32": {"stream aborts", "voice errors", "Qwen3-TTS clips", "Qwen3-TTS predictor"},
}


def statuses():
    return {status.name: status for *_, status in patching.examine(patching.features())}


def obstacles():
    return {name: status.obstacle for name, status in statuses().items() if status.obstacle}


def test_every_feature_fits_unless_the_engine_has_mended_its_fault():
    assert obstacles() == {}
    assert {name for name, status in statuses().items() if not status.is_needed} == NOT_NEEDED[engine_version()[:4]]


def test_changed_target_switches_off_its_features_and_those_that_build_on_them(monkeypatch):
    from vllm_omni.diffusion.diffusion_engine import DiffusionEngine

    monkeypatch.setattr(DiffusionEngine, "abort", lambda self, request_id, reason: None)
    found = obstacles()
    assert found.keys() == {"cancellation", "progress and stalls", "FLUX.2 masks"}
    assert "abort does not fit this engine (it takes (self, request_id, reason)" in found["cancellation"]


def test_fusing_stands_aside_if_the_worker_calls_a_method_that_our_manager_lacks(monkeypatch):
    from omni_sm_serve.plugins.lora.fused import FusedManager

    monkeypatch.delattr(FusedManager, "list_adapters")
    assert "lora_manager.list_adapters" in obstacles()[plugin_api.FUSING]


def test_missing_guards_are_those_of_the_model(monkeypatch):
    from vllm_omni.entrypoints.async_omni import AsyncOmni

    monkeypatch.setattr(AsyncOmni, "generate", lambda self, inputs: None)
    monkeypatch.setattr(plugin_api, "statuses", statuses())
    assert plugin_api.missing_guards({"sd3"}) == ()
    checks, voices = plugin_api.missing_guards({plugin_api.AUTOREGRESSIVE, "qwen3_tts"})
    assert ("AsyncOmni.generate" in checks, "'Qwen3-TTS voices'" in voices) == (True, True)


def test_plugin_imports_nothing_heavy_unless_it_is_switched_on():
    program = "import sys, omni_sm_serve.plugins.patching as p; p.install(); print({'torch', 'vllm'} & {*sys.modules})"
    off = {"OMNI_SM_CPU": "", "OMNI_SM_FUSE_LORA": "false", "OMNI_SM_CUDA_GRAPHS": "off"}
    assert subprocess.check_output([sys.executable, "-c", program], env=os.environ | off, text=True) == "set()\n"
