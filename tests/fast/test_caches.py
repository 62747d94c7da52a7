"""Where the caches go, on made-up machines."""

import functools

import pytest

from omni_sm_serve.engine import caches
from omni_sm_serve.engine.command import engine_command
from omni_sm_serve.settings import Settings

SAGEMAKER = {"/": "overlay", "/proc": "proc", "/tmp": "ext4", "/opt/ml/model": "ext4"}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """`machine(mounts, files, **variables)` gives the variables that move, and our own folder."""
    monkeypatch.setattr(caches.os, "getpid", lambda: 2)

    def machine(mounts=SAGEMAKER, files=(), folders=("opt/ml",), **variables):
        for folder in ("proc", "tmp", "root", *folders):
            (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        (tmp_path / "proc/mounts").write_text("".join(f"dev {at} {kind} rw 0 0\n" for at, kind in mounts.items()))
        for name, text in dict(files).items():
            (tmp_path / "root" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "root" / name).write_text(text)
        environ = {"HOME": str(tmp_path / "root"), **variables}
        return caches.moved(environ, tmp_path), caches.own_folder(environ, tmp_path)

    return machine


def test_on_sagemaker_all_go_to_the_large_volume(machine):
    moved, own = machine(files={".cache/flashinfer/0.6/flashinfer_jit.log": "", ".cache/pip/wheel": "x"})
    assert {"HF_HOME", "VLLM_CACHE_ROOT", "TRITON_HOME", "FLASHINFER_WORKSPACE_BASE", "CUDA_CACHE_PATH"} < moved.keys()
    assert all(path.startswith("/tmp/omni-sm-cache/") for path in (*moved.values(), str(own)))
    assert "HF_HUB_CACHE" not in moved


@pytest.mark.parametrize(
    ("mounts", "folders"),
    [
        pytest.param({"/": "ext4", "/tmp": "ext4"}, ["opt/ml"], id="a workstation"),
        pytest.param({"/": "overlay", "/opt/ml/model": "ext4"}, ["opt/ml"], id="docker run"),
        pytest.param({"/": "overlay", "/tmp": "tmpfs"}, ["opt/ml"], id="/tmp in memory"),
        pytest.param({"/": "overlay", "/tmp": "ext4"}, [], id="a development container"),
    ],
)
def test_elsewhere_nothing_moves(machine, tmp_path, mounts, folders):
    assert machine(mounts, folders=folders) == ({}, tmp_path / "root/.cache/omni-sm-serve")


@pytest.mark.parametrize(
    ("given", "hub"),
    [
        ({"HF_HOME": "/mine"}, set()),
        ({"XDG_CACHE_HOME": "/mine"}, set()),
        ({"files": {".cache/huggingface/hub/models--a--b/refs/main": "abc"}}, set()),
        ({"mounts": SAGEMAKER | {"/root/.cache/huggingface": "ext4"}}, set()),
        ({"mounts": SAGEMAKER | {"/root/.cache/huggingface/hub": "ext4"}}, set()),
        ({"mounts": SAGEMAKER | {"/root/.cache": "nfs"}}, set()),
        ({"files": {".cache/huggingface/token": "hf_x"}}, {"HF_HUB_CACHE"}),
        ({"files": {".cache/huggingface/token": "hf_x"}, "HUGGINGFACE_HUB_CACHE": "/mine"}, set()),
    ],
)
def test_hub_cache_that_is_set_baked_in_or_mounted_stays(machine, given, hub):
    moved, _ = machine(**given)
    assert {name for name in moved if name.startswith("HF_")} == hub
    assert "TRITON_HOME" in moved


def test_engine_gets_the_variables(machine, tmp_path, monkeypatch):
    moved, _ = machine()
    monkeypatch.setattr(caches, "moved", functools.partial(caches.moved, root=tmp_path))
    environ = {"HF_MODEL_ID": "a/b", "HOME": str(tmp_path / "root"), "CUDA_CACHE_PATH": "/mine"}
    command = engine_command(Settings.from_env(environ), port=1, version="0.28.0", scratch="", environ=environ)
    assert (command.environment["HF_HOME"], command.environment["CUDA_CACHE_PATH"]) == (moved["HF_HOME"], "/mine")
