"""What can be checked of the image without building it. scripts/test-image builds it."""

import json
import re
import runpy
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest

ROOT = Path(__file__).parents[2]
DOCKERFILE = (ROOT / "docker" / "Dockerfile").read_text()
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
install = SimpleNamespace(**runpy.run_path(str(ROOT / "docker" / "install.py")))
MOONCAKE, CUDA13 = "mooncake-transfer-engine", "mooncake-transfer-engine-cuda13"


def instruction(name):
    return re.search(rf"^{name} (.+)", DOCKERFILE, re.MULTILINE)[1]


def test_the_base_image_has_the_engine_that_the_tests_run():
    assert f"vllm-omni=={instruction('ARG').rpartition(':v')[2]}" in PROJECT["optional-dependencies"]["engine"]


def test_the_entrypoint_is_our_script_in_exec_form():
    assert json.loads(instruction("ENTRYPOINT")) == list(PROJECT["scripts"])
    assert json.loads(instruction("CMD")) == ["serve"]


def test_the_build_context_has_what_the_package_is_built_from():
    kept = set(re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
    assert kept >= {"pyproject.toml", "omni_sm_serve", PROJECT["readme"], *PROJECT.get("license-files", ())}


def test_the_base_is_held_at_its_versions():
    base = {"torch": "2.13.0+cu130", "vllm": "0.28.1rc1.dev5+g1a2b", "distro-info": "1.1build1", "omni-sm-serve": "0.1"}
    base["uvloop"] = "0.22.1"
    assert install.constraints(base).split() == [
        "torch==2.13.0+cu130",
        "vllm==0.28.1rc1.dev5+g1a2b",
    ]


def test_every_install_is_constrained_or_resolves_nothing():
    steps = install.steps({MOONCAKE: "0.3.11"}, "13.0", "base.txt")
    assert [step[1] for step in steps if step[0] == "install"] == ["--constraint", "--no-deps", "--no-deps"]


@pytest.mark.parametrize(
    ("base", "cuda", "removed"),
    [
        ({MOONCAKE: "0.3.11"}, "13.0", [MOONCAKE]),
        ({MOONCAKE: "0.3.11", CUDA13: "0.3.10"}, "13.0", [MOONCAKE, CUDA13]),
        ({MOONCAKE: "0.3.11"}, "12.9", []),
        ({MOONCAKE: "0.3.11"}, None, []),
        ({CUDA13: "0.3.11"}, "13.0", []),
        ({}, "13.0", []),
    ],
)
def test_mooncake_is_replaced_only_on_cuda_13(base, cuda, removed):
    swap = [["uninstall", *removed], ["install", "--no-deps", f"{CUDA13}==0.3.11"]] if removed else []
    assert install.steps(base | {"s3tokenizer": "0.3.0"}, cuda, "base.txt")[1:] == swap


def test_engine_extras_add_only_their_own_requirements():
    requirements = [
        "torch==2",
        'uvloop; sys_platform == "linux"',
        'fugashi>=1.2.0; extra == "indextts2"',
        'wetext; sys_platform != "linux" and extra == "indextts2"',
        'pytest; extra == "dev"',
    ]
    assert install.needs_of_extras("", requirements) == []
    more = install.needs_of_extras("indextts2, dev", requirements)
    assert install.steps({}, None, "base.txt", more)[0][-2:] == more == ["fugashi>=1.2.0", "pytest"]
    with pytest.raises(SystemExit, match="names indextts,"):
        install.needs_of_extras("indextts", requirements)


def test_the_image_gets_bytecode_whatever_does_not_compile(tmp_path, monkeypatch):
    for name, text in (("broken.py", "print 1"), ("sound.py", "")):
        (tmp_path / name).write_text(text)
    monkeypatch.setattr("site.getsitepackages", lambda: [str(tmp_path), str(tmp_path / "absent")])
    monkeypatch.setitem(install.compile_bytecode.__globals__, "find_spec", lambda name: None)
    install.compile_bytecode()
    assert [file.name.partition(".")[0] for file in tmp_path.glob("__pycache__/*")] == ["sound"]
