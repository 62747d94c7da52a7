"""Hashes everything that the engine's compiled code depends on, to name its entry in the compile cache."""

import hashlib
import json
import platform
import re
from importlib import metadata
from pathlib import Path

from omni_sm_serve import __version__
from omni_sm_serve.engine.command import engine_command
from omni_sm_serve.engine.gpus import visible_gpus
from omni_sm_serve.engine.log_filter import LEVEL_SETTING
from omni_sm_serve.settings import Settings

_PACKAGES = re.compile(r"torch|triton|vllm|diffusers|transformers|flash|nvidia|cuda", re.IGNORECASE)
_VARIABLES = re.compile(r"VLLM_|TORCH|TRITON_|DIFFUSION_|FLASHINFER_|OMNI_SM_(CPU|FUSE_LORA|CUDA_GRAPHS|WARMUP)")
_WITHOUT_EFFECT = ("VLLM_HOST_IP", "VLLM_API_KEY", LEVEL_SETTING)
_SMALL_TEXTS = (".json", ".yaml", ".yml", ".py")


def fingerprint(settings: Settings, version: str, folder: Path) -> str:
    """Returns the hash. The `folder` of the compiled code counts too, as its files name each other by whole paths."""
    command = engine_command(settings, port=0, version=version, scratch="")
    packages = [(found.name, found.version) for found in metadata.distributions() if _PACKAGES.match(found.name or "")]
    facts = {
        "gpus": [] if settings.cpu else visible_gpus(),
        "platform": [platform.machine(), platform.python_version(), __version__, str(folder)],
        "packages": sorted(packages),
        "model": _model_files(Path(str(settings.model))),
        "flags": command.arguments,
        "variables": {
            name: value
            for name, value in command.environment.items()
            if _VARIABLES.match(name) and name not in _WITHOUT_EFFECT
        },
    }
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:32]


def _model_files(model: Path) -> dict[str, str | int]:
    """Returns a hash or a size for each of the model's files. Compiled code does not depend on the weights' values."""
    files = {str(file.relative_to(model)): file for file in model.rglob("*") if file.is_file()}
    return {
        name: hashlib.sha256(file.read_bytes()).hexdigest() if file.suffix in _SMALL_TEXTS else file.stat().st_size
        for name, file in files.items()
        if not name.startswith(("adapters/", "."))
    }
