"""Checks whether the engine's packages are compatible with each other.

The wanted versions come from the engine's own metadata wherever it has them, so they hold for any release.
"""

import os
import re
from collections.abc import Iterator
from importlib import metadata
from importlib.util import cache_from_source, find_spec

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from omni_sm_serve.doctor.finding import Finding
from omni_sm_serve.doctor.installed import TorchBuild, version_of

# DeepEP is compiled into the base image, and no metadata says which commit belongs there.
DEEPEP_COMMITS = {(0, 28): "d4f41e4e93602a15e95f55f6ee8df8f1aaa0e4bb"}
DEEPEP_MIN_NCCL = Version("2.30.4")

_ENGINE = ("vllm", "vllm-omni")
_WATCHED = ("torch", "transformers", "diffusers", "flashinfer-python")
_SLOW_IMPORTS = ("torch", "transformers", "diffusers", "vllm", "vllm_omni")
_MOONCAKE = "mooncake-transfer-engine"
# This version dropped ReplicateConfig.with_soft_pin, which vLLM-Omni sets up to 0.30 at least.
_MOONCAKE_TOO_NEW = Version("0.3.13")


def check_stack(engine_version: str, build: TorchBuild) -> Iterator[Finding]:
    release = Version(engine_version).release[:2]
    yield Finding("ok", "vllm-omni", engine_version)
    yield _vllm(release)
    yield from _watched()
    yield from _flashinfer_kernels()
    toolkit = f"CUDA {build.cuda}" if build.cuda else f"ROCm {build.rocm}" if build.rocm else "the CPU only"
    yield Finding("ok", "toolkit", f"torch is built for {toolkit}")
    yield _bytecode()
    yield from _deepep(release, build)
    yield _mooncake(release, build)
    if version := version_of("s3tokenizer"):
        yield Finding("ok", "s3tokenizer", version)
    else:
        yield Finding("warn", "s3tokenizer", "not installed. CosyVoice3 needs it.")


def _bytecode() -> Finding:
    sources = {name: spec.origin for name in _SLOW_IMPORTS if (spec := find_spec(name)) and spec.origin}
    if bare := [name for name, source in sources.items() if not os.path.exists(cache_from_source(source))]:
        advice = "Every new container compiles them. Run python -m compileall on site-packages in the image."
        return Finding("warn", "bytecode", f"none for {', '.join(bare)}. {advice}")
    return Finding("ok", "bytecode", "the engine's is compiled")


def _vllm(release: tuple[int, ...]) -> Finding:
    version = version_of("vllm")
    if version and Version(version).release[:2] == release:
        return Finding("ok", "vllm", version)
    return Finding("fail", "vllm", f"{version or 'not installed'}, but vllm-omni needs {release[0]}.{release[1]}.x.")


def _watched() -> Iterator[Finding]:
    wanted = [(owner, requirement) for owner in _ENGINE for requirement in _requirements(owner)]
    for name in _WATCHED:
        version = version_of(name)
        needs = {
            f"{owner} needs {requirement.specifier or 'it'}": bool(
                version and requirement.specifier.contains(version, prereleases=True)
            )
            for owner, requirement in wanted
            if canonicalize_name(requirement.name) == name
        }
        if unmet := [need for need, met in needs.items() if not met]:
            yield Finding("fail", name, f"{version or 'not installed'}, but {' and '.join(unmet)}.")
        elif version:
            yield Finding("ok", name, f"{version} ({'; '.join(needs)})" if needs else version)


def _requirements(owner: str) -> list[Requirement]:
    """Returns a package's requirements, without those of its extras and of other platforms."""
    listed = map(Requirement, metadata.requires(owner) or ()) if version_of(owner) else ()
    return [each for each in listed if not each.marker or each.marker.evaluate({"extra": ""})]


def _flashinfer_kernels() -> Iterator[Finding]:
    """Checks that FlashInfer's precompiled kernels match its version, as it refuses to load any others."""
    wanted = version_of("flashinfer-python")
    for name in ("flashinfer-cubin", "flashinfer-jit-cache"):
        if wanted and (version := version_of(name)):
            if Version(version).public == Version(wanted).public:
                yield Finding("ok", name, version)
            else:
                yield Finding("fail", name, f"{version}, but flashinfer-python is {wanted}. Install the same version.")


def _deepep(release: tuple[int, ...], build: TorchBuild) -> Iterator[Finding]:
    version, nccl = version_of("deep-ep"), version_of(f"nvidia-nccl-cu{build.cuda_major}")
    commit = DEEPEP_COMMITS.get((release[0], release[1]))
    built_from = re.search(r"\+g?([0-9a-f]{7,40})$", version or "")
    if not version:
        yield Finding("ok", "DeepEP", "not installed. Only expert parallelism can use it.")
    elif commit and built_from and not commit.startswith(built_from[1]):
        yield Finding("warn", "DeepEP", f"{version}, but this engine goes with commit {commit}.")
    else:
        yield Finding("ok", "DeepEP", version)
    if nccl and version and Version(nccl) < DEEPEP_MIN_NCCL:
        yield Finding("warn", "NCCL", f"{nccl}, but DeepEP needs {DEEPEP_MIN_NCCL} or newer.")
    elif nccl:
        yield Finding("ok", "NCCL", nccl)


def _mooncake(release: tuple[int, ...], build: TorchBuild) -> Finding:
    default, cuda13 = version_of(_MOONCAKE), version_of(f"{_MOONCAKE}-cuda13")
    if default and cuda13:
        return Finding("fail", "Mooncake", "two builds overwrite each other's files. Uninstall both and install one.")
    if not (version := default or cuda13):
        return Finding("ok", "Mooncake", "not installed. Only its connectors need it.")
    name, linked = (_MOONCAKE, 12) if default else (f"{_MOONCAKE}-cuda13", 13)
    if {linked, build.cuda_major} == {12, 13}:
        other = f"{_MOONCAKE}-cuda13" if default else _MOONCAKE
        return Finding("fail", "Mooncake", f"{name} links CUDA {linked}. Replace it by {other}=={version}.")
    if release <= (0, 30) and Version(version) >= _MOONCAKE_TOO_NEW:
        limit = f"the engine's MooncakeStoreConnector needs one before {_MOONCAKE_TOO_NEW}"
        return Finding("warn", "Mooncake", f"{name} {version}, but {limit}.")
    return Finding("ok", "Mooncake", f"{name} {version}")
