import py_compile
import sys
from importlib import metadata

import pytest

from omni_sm_serve import cli
from omni_sm_serve.doctor import features
from omni_sm_serve.doctor.report import examine
from omni_sm_serve.plugin_api import FUSING, STAGES_SWITCH, SWITCH, FeatureStatus
from tests.support.adapters import write_adapter, write_kohya

REQUIRES = {
    "vllm": ["torch==2.13.0", "flashinfer-python==0.6.16.post3", 'diffusers<0.1; extra == "old"'],
    "vllm-omni": ["transformers>=5.10.1,<5.15"],
}
HEALTHY = {
    "vllm": "0.28.0",
    "vllm-omni": "0.28.0",
    "torch": "2.13.0+cu130",
    "transformers": "5.14.1",
    "diffusers": "0.40.0",
    "flashinfer-python": "0.6.16.post3",
    "flashinfer-jit-cache": "0.6.16.post3+cu130",
    "deep-ep": "2.0.0+d4f41e4",
    "nvidia-nccl-cu13": "2.30.4",
    "mooncake-transfer-engine-cuda13": "0.3.11",
    "s3tokenizer": "0.3.0",
}
H100 = "echo '0, NVIDIA H100, 81559 MiB, 9.0, 580.65.06'"
CUDA12_MOONCAKE = {"mooncake-transfer-engine": "0.3.11", "mooncake-transfer-engine-cuda13": None}


@pytest.fixture
def machine(tmp_path, model_dir, monkeypatch):
    """`machine(...)` makes these packages the only installed ones, and returns the findings by subject."""

    def machine(packages=None, *, smi=H100, torch="cuda = '13.0'", statuses=(), **variables):
        found = {status.name: status for status in (FeatureStatus(FUSING, SWITCH), *statuses)}
        monkeypatch.setattr(features, "read_statuses", lambda: found)
        site = tmp_path / "site"
        (site / "torch").mkdir(parents=True)
        (site / "torch" / "version.py").write_text(torch)
        for name, version in (HEALTHY | (packages or {})).items():
            if version:
                info = site / f"{name.replace('-', '_')}-{version}.dist-info"
                info.mkdir()
                requires = "".join(f"Requires-Dist: {line}\n" for line in REQUIRES.get(name, []))
                (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n{requires}")
        if smi:
            (site / "nvidia-smi").write_text(f"#!/bin/sh\n{smi}\n")
            (site / "nvidia-smi").chmod(0o755)
        discover = metadata.Distribution.discover
        monkeypatch.setattr(metadata.Distribution, "discover", lambda **query: discover(**query, path=[str(site)]))
        defaults = {"PATH": str(site), "OMNI_SM_MODEL_DIR": str(model_dir), "SM_VLLM_ENABLE_LORA": "true"}
        for name, value in (defaults | variables).items():
            monkeypatch.setenv(name, value)
        return {finding.subject: finding for finding in examine()}

    return machine


@pytest.fixture
def run_doctor(monkeypatch, capsys):
    """Returns the exit status or message, and the output."""

    def run_doctor():
        monkeypatch.setattr(sys, "argv", ["omni-sm-serve", "doctor"])
        with pytest.raises(SystemExit) as ending:
            cli.main()
        return ending.value.code, capsys.readouterr().out

    return run_doctor


def troubles(findings):
    return {subject: finding.level for subject, finding in findings.items() if finding.level != "ok"}


def test_a_healthy_machine(machine, model_dir):
    findings = machine(SM_VLLM_MAX_NUM_SEQS="8")
    assert troubles(findings) == {}
    assert "CUDA 13.0" in findings["toolkit"].text
    assert findings["GPU 0"].text == "NVIDIA H100, 81559 MiB, compute capability 9.0"
    assert findings["driver"].text == "580.65.06"
    assert findings["command"].text.startswith(f"vllm serve {model_dir} --omni ")
    assert " --max-num-seqs 8 " in findings["command"].text
    assert findings["adapter ink"].text == f"{model_dir}/adapters/ink (rank 4)"


@pytest.mark.parametrize(
    ("packages", "subject", "level", "words"),
    [
        ({"vllm-omni": None}, "vllm-omni", "fail", "[engine]"),
        ({"vllm": "0.30.0"}, "vllm", "fail", "needs 0.28.x"),
        ({"vllm": None}, "vllm", "fail", "not installed"),
        ({"torch": "2.12.0"}, "torch", "fail", "vllm needs ==2.13.0"),
        ({"transformers": "5.15.0"}, "transformers", "fail", "vllm-omni needs <5.15"),
        ({"transformers": None}, "transformers", "fail", "not installed"),
        ({"flashinfer-python": "0.6.17", "flashinfer-jit-cache": None}, "flashinfer-python", "fail", "0.6.16.post3"),
        ({"flashinfer-cubin": "0.6.15"}, "flashinfer-cubin", "fail", "0.6.16.post3"),
        ({"deep-ep": "2.0.0+73b6ea4"}, "DeepEP", "warn", "d4f41e4e9"),
        ({"nvidia-nccl-cu13": "2.29.7"}, "NCCL", "warn", "2.30.4"),
        (CUDA12_MOONCAKE, "Mooncake", "fail", "mooncake-transfer-engine-cuda13==0.3.11"),
        ({"mooncake-transfer-engine": "0.3.11"}, "Mooncake", "fail", "two builds"),
        ({"mooncake-transfer-engine-cuda13": "0.3.13.post1"}, "Mooncake", "warn", "before 0.3.13"),
        ({"s3tokenizer": None}, "s3tokenizer", "warn", "CosyVoice3"),
    ],
)
def test_a_package_that_does_not_fit(machine, packages, subject, level, words):
    findings = machine(packages)
    assert troubles(findings) == {subject: level}
    assert words in findings[subject].text


@pytest.mark.parametrize(
    ("packages", "torch"),
    [
        (CUDA12_MOONCAKE, "cuda = '12.9'"),
        ({"deep-ep": None, "nvidia-nccl-cu13": "2.29.7"}, "cuda = '13.0'"),
        ({"vllm": "0.30.0", "vllm-omni": "0.30.0rc1", "deep-ep": "2.1.0+73b6ea4"}, "cuda = '13.0'"),
    ],
)
def test_other_stacks_that_fit(machine, packages, torch):
    assert troubles(machine(packages, torch=torch)) == {}


@pytest.mark.parametrize(
    ("smi", "subject", "level", "words"),
    [
        (H100.replace("580.65.06", "535.183.01"), "driver", "warn", "InferenceAmiVersion"),
        (f"{H100}; echo '1, Tesla T4, 15360 MiB, 7.5, 580.65.06'", "GPU 1", "warn", "float16"),
        ("echo '0, Tesla V100, 16384 MiB, 7.0, 580.65.06'", "GPU 0", "fail", "needs 7.5"),
        ("echo 'Driver/library version mismatch'; exit 18", "GPU", "warn", "version mismatch"),
        (H100.replace("9.0", "[N/A]"), "GPU", "warn", "no usable answer"),
        ("true", "GPU", "warn", "no usable answer"),
        (None, "GPU", "warn", "none is visible"),
    ],
)
def test_gpus_and_drivers(machine, smi, subject, level, words):
    findings = machine(smi=smi)
    assert troubles(findings) == {subject: level}
    assert words in findings[subject].text


def test_rocm_is_named_and_its_gpus_are_not_judged(machine):
    findings = machine(torch="cuda = None\nhip = '7.1'")
    assert "ROCm 7.1" in findings["toolkit"].text
    assert troubles(findings) == {"GPU": "warn"}


def test_the_cpu_needs_no_gpu(machine):
    assert troubles(machine(smi=None, OMNI_SM_CPU="true")) == {}


@pytest.mark.parametrize(
    "variables",
    [
        {"SM_VLLM_PORT": "http"},
        {"SM_VLLM_UDS": "/s"},
        {"SM_VLLM_SERVED_MODEL_NAME": "[a"},
        {"OMNI_SM_DEFAULT_ROUTE": "/v1/audio/speach"},
    ],
)
def test_a_setting_that_cannot_be_used_is_named(machine, variables):
    findings = machine(**variables)
    assert troubles(findings) == {"settings": "fail"}
    assert next(iter(variables)) in findings["settings"].text


def test_a_model_path_must_exist_and_a_hub_id_need_not(machine, tmp_path, monkeypatch):
    assert troubles(machine(SM_VLLM_MODEL="org/name")) == {}
    monkeypatch.setenv("SM_VLLM_MODEL", str(tmp_path / "gone"))
    assert [finding.subject for finding in examine() if finding.level == "fail"] == ["model"]


@pytest.mark.parametrize(
    ("path", "variables", "level"),
    [
        ("adapters/ink", {"SM_VLLM_LORA_SCALE": "0.5"}, "ok"),
        ("gone", {}, "fail"),
        ("adapters/ink", {"OMNI_SM_FUSE_LORA": "false"}, "warn"),
        ("adapters/ink", {"OMNI_SM_FUSE_LORA": "false", "SM_VLLM_LORA_SCALE": "0.5"}, "fail"),
    ],
)
def test_distilled_adapter_is_checked(machine, model_dir, path, variables, level):
    findings = machine(SM_VLLM_LORA_BACKEND="distill", SM_VLLM_LORA_PATH=str(model_dir / path), **variables)
    assert findings["distilled adapter"].level == level


def test_each_broken_adapter_is_reported(machine, model_dir, tmp_path):
    write_adapter(model_dir / "adapters" / "foreign", layer="transformer_blocks.9.attn.to_q")
    findings = machine(SM_VLLM_LORA_MODULES="hub=org/name", SM_VLLM_LORA_PATH=str(tmp_path / "gone"))
    assert troubles(findings) == {"adapter foreign": "fail", "default adapter": "fail"}
    assert "another model" in findings["adapter foreign"].text
    assert "not checked" in findings["adapter hub"].text


@pytest.mark.parametrize(
    ("variables", "said", "level"),
    [
        ({}, "fused into the weights", "ok"),
        ({"SM_VLLM_QUANTIZATION": "fp8"}, "LoRA layers, because the weights are quantised", "ok"),
        ({"SM_VLLM_ENABLE_LAYERWISE_OFFLOAD": "true"}, "LoRA layers, because the weights are offloaded", "ok"),
        ({"SM_VLLM_USE_HSDP": "false"}, "fused into the weights", "ok"),
        ({"OMNI_SM_FUSE_LORA": "false"}, "own loader and LoRA layers, because OMNI_SM_FUSE_LORA", "warn"),
    ],
)
def test_way_of_applying_adapters(machine, model_dir, variables, said, level):
    write_kohya(model_dir / "adapters/pen.safetensors")
    (model_dir / "adapters/pen.ckpt").touch()
    findings = machine(**variables)
    assert said in findings["LoRA"].text
    assert findings["adapter pen"].level == level
    assert findings["not used"].text == f"{model_dir}/adapters/pen.ckpt"


def test_adapters_with_lora_off(machine):
    assert machine(SM_VLLM_ENABLE_LORA="false")["adapters"].text.startswith("ink, oil cannot be chosen")


def test_no_secret_is_printed(machine, run_doctor):
    machine(SM_VLLM_API_KEY='["k3y", "k3y\'s twin"]', SM_VLLM_HF_TOKEN="hf_t0ken", SM_VLLM_TOKENIZER="a/hf_t0ken")
    status, output = run_doctor()
    assert status == 0
    assert all(shown in output for shown in ("VLLM_API_KEY='***'", "HF_TOKEN='***'", "--tokenizer 'a/***'"))
    assert not any(secret in output for secret in ("k3y", "twin", "hf_t0ken"))


def test_an_image_build_passes_without_a_gpu_or_a_model(machine, run_doctor, tmp_path):
    assert troubles(machine(smi=None, OMNI_SM_MODEL_DIR=str(tmp_path / "none"))) == {"GPU": "warn", "model": "warn"}
    assert run_doctor()[0] == 0


def test_a_failure_fails_the_command_after_the_whole_report(machine, run_doctor):
    machine({"torch": "2.12.0"})
    status, output = run_doctor()
    assert status == "Error: These checks failed: torch."
    assert "adapter oil" in output


def test_engine_without_bytecode_is_a_warning(machine, tmp_path, monkeypatch):
    (tmp_path / "vllm.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    finding = machine()["bytecode"]
    assert (finding.level, "none for vllm" in finding.text) == ("warn", True)
    py_compile.compile(tmp_path / "vllm.py")
    assert {finding.subject: finding.level for finding in examine()}["bytecode"] == "ok"


@pytest.mark.parametrize(("allowed", "level"), [("", "fail"), ("true", "warn")])
def test_missing_guard_fails_and_missing_speed_up_warns(machine, allowed, level):
    statuses = [
        FeatureStatus("checks", STAGES_SWITCH, guards="speech models", obstacle="its patch of a:b does not fit"),
        FeatureStatus(FUSING, SWITCH, obstacle="its patch of c:d does not fit"),
        FeatureStatus("aborts", STAGES_SWITCH, is_needed=False),
    ]
    findings = machine(statuses=statuses, OMNI_SM_ALLOW_MISSING_GUARDS=allowed)
    assert troubles(findings) == {"checks": level, FUSING: "warn"}
    assert "a:b" in findings["checks"].text
    assert "engine's own loader and LoRA layers, because its patch of c:d" in findings["LoRA"].text
    assert findings["aborts"].text.startswith("not needed")
