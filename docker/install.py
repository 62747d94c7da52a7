"""Installs omni-sm-serve into the base image's Python, and keeps the versions of what is already there."""

import compileall
import os
import re
import shutil
import site
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

SOURCE = Path(__file__).resolve().parents[1]
# boto3 is for S3 media. onnx is the one import of s3tokenizer that the engine does not bring.
ADDITIONS = ("boto3", "onnx")
# CosyVoice3 imports it. It is installed without its requirements: resolving torch's would undo a base's newer NCCL.
S3TOKENIZER = "s3tokenizer==0.3.0"
MOONCAKE = "mooncake-transfer-engine"
# A base's uvicorn and uvloop may be older than pyproject.toml allows. The engine takes any.
MAY_CHANGE = ("omni-sm-serve", "uvicorn", "uvloop")


def installed() -> dict[str, str]:
    """Where a package is there twice, the version that Python would import."""
    versions: dict[str, str] = {}
    for package in metadata.distributions():
        if name := package.metadata.get("Name"):
            versions.setdefault(re.sub(r"[-_.]+", "-", name).lower(), package.version)
    return versions


def constraints(base: dict[str, str]) -> str:
    """Leaves out the operating system's packages with versions such as 1.1build1, which installers cannot parse."""
    standard = re.compile(r"(\d+!)?\d+(\.\d+)*((a|b|rc)\d+)?(\.post\d+)?(\.dev\d+)?(\+[\w.]+)?")
    kept = {name: version for name, version in base.items() if name not in MAY_CHANGE and standard.fullmatch(version)}
    return "".join(f"{name}=={version}\n" for name, version in kept.items())


def needs_of_extras(extras: str, requirements: list[str]) -> list[str]:
    """Only what the engine's extras add. To install `vllm-omni[extra]` would resolve all of its requirements again."""
    from packaging.requirements import Requirement

    conditional = [(parsed, parsed.marker) for parsed in map(Requirement, requirements) if parsed.marker]
    needs = []
    for extra in extras.replace(",", " ").split():
        own = [it for it, marker in conditional if marker.evaluate({"extra": extra}) and not marker.evaluate()]
        if not own:
            sys.exit(f"ENGINE_EXTRAS names {extra}, which is no extra of this vLLM-Omni.")
        needs += [str(requirement).partition(";")[0].strip() for requirement in own]
    return needs


def steps(base: dict[str, str], cuda: str | None, constraints_file: str, more: Sequence[str] = ()) -> list[list[str]]:
    plan = [["install", "--constraint", constraints_file, str(SOURCE), *ADDITIONS, *more]]
    if "s3tokenizer" not in base:
        plan.append(["install", "--no-deps", S3TOKENIZER])
    if MOONCAKE in base and (cuda or "").startswith("13."):  # the default wheel links CUDA 12
        # The two builds share their files, so whichever of them is there goes first.
        plan.append(["uninstall", *(name for name in (MOONCAKE, f"{MOONCAKE}-cuda13") if name in base)])
        plan.append(["install", "--no-deps", f"{MOONCAKE}-cuda13=={base[MOONCAKE]}"])
    return plan


def run_installer(action: str, *arguments: str) -> None:
    if find_spec("pip"):
        command = [sys.executable, "-m", "pip", "--no-cache-dir", action, *(["--yes"] if action == "uninstall" else [])]
    elif shutil.which("uv"):
        command = ["uv", "--no-cache", "pip", action, "--python", sys.executable]
    else:
        sys.exit(f"The base image has neither pip for {sys.executable} nor uv.")
    environment = os.environ | {"PIP_BREAK_SYSTEM_PACKAGES": "1", "UV_BREAK_SYSTEM_PACKAGES": "1"}
    if subprocess.run([*command, *arguments], env=environment).returncode:
        sys.exit(f"Failed: {action} {' '.join(arguments)}")


def compile_bytecode() -> None:
    """uv leaves it out, and each new container would compile the engine's imports again. Some files never compile."""
    for folder in filter(os.path.isdir, {*site.getsitepackages(), *package_folders("vllm", "vllm_omni")}):
        compileall.compile_dir(folder, quiet=2, workers=0)


def package_folders(*names: str) -> list[str]:
    """An editable install lies outside site-packages."""
    return [folder for name in names if (spec := find_spec(name)) for folder in spec.submodule_search_locations or ()]


def main() -> None:
    base = installed()
    if "vllm-omni" not in base:
        sys.exit(f"vLLM-Omni is not installed for {sys.executable}. BASE_IMAGE must be an image that has it.")
    import torch

    more = needs_of_extras(os.environ.get("ENGINE_EXTRAS", ""), metadata.requires("vllm-omni") or [])
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as file:
        file.write(constraints(base))
        file.flush()
        for step in steps(base, torch.version.cuda, file.name, more):
            run_installer(*step)
    compile_bytecode()


if __name__ == "__main__":
    main()
