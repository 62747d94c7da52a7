"""Checks the adapters that `serve` would find, and predicts how it would apply them."""

import dataclasses
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from omni_sm_serve import models, plugin_api
from omni_sm_serve.adapters.files import unused_files
from omni_sm_serve.adapters.inspection import inspect_adapter
from omni_sm_serve.adapters.layers import ModelLayers
from omni_sm_serve.doctor.finding import Finding
from omni_sm_serve.errors import BadRequestError
from omni_sm_serve.plugin_api import FeatureStatus, LoraWay
from omni_sm_serve.settings import Settings

_DEFAULT = "default adapter"
_DISTILLED = "distilled adapter"


@dataclass(frozen=True)
class _Candidate:
    subject: str
    name: str
    path: str


def check_adapters(settings: Settings, statuses: Mapping[str, FeatureStatus]) -> Iterator[Finding]:
    way, reason = _expected_way(settings, statuses)
    candidates = [_Candidate(f"adapter {name}", name, path) for name, path in settings.adapter_sources.items()]
    if candidates and not settings.enable_lora:
        names = ", ".join(settings.adapter_sources)
        yield Finding("warn", "adapters", f"{names} cannot be chosen without SM_VLLM_ENABLE_LORA=true.")
        candidates = []
    if settings.lora_backend == "peft" and settings.lora_paths:
        default = settings.locate(settings.lora_paths[0])
        if os.path.isfile(default) and way == "engine":
            yield Finding("warn", _DEFAULT, f"{default} is a single file, which usually needs the LoRA plugin.")
        else:
            candidates.append(_Candidate(_DEFAULT, _DEFAULT, default))
    if settings.lora_backend == "distill" and way != "engine":
        candidates += [_Candidate(_DISTILLED, _DISTILLED, settings.locate(path)) for path in settings.lora_paths]
    elif settings.lora_backend == "distill":
        yield _check_distilled_by_engine(settings, reason)
    if settings.adapters:
        yield Finding("ok", "adapters", f"from {settings.adapters}, each checked at its first use")
    elif not candidates and not settings.adapter_sources and not settings.lora_paths:
        yield Finding("ok", "adapters", "none")
    if candidates or settings.enable_lora:
        caveat = "" if way == "engine" else " The log confirms or corrects this once the model has loaded."
        yield Finding("ok", "LoRA", plugin_api.describe(way, reason) + caveat)
    layers = ModelLayers.read(settings.model if candidates else None)
    for candidate in candidates:
        goes_by_order = candidate.name == _DISTILLED and len(settings.lora_paths) == 2
        own = dataclasses.replace(layers, unnamed_expert="high") if goes_by_order else layers
        yield _check_candidate(candidate, settings, own, way, reason)
    if settings.enable_lora:
        yield from _unused(settings, [candidate.path for candidate in candidates])


def _check_candidate(
    candidate: _Candidate, settings: Settings, layers: ModelLayers, way: LoraWay, reason: str
) -> Finding:
    try:
        adapter = inspect_adapter(candidate.name, candidate.path, layers)
        adapter.check(way, reason)
    except BadRequestError as error:
        if settings.is_loose_adapter(candidate.name):
            return Finding("warn", candidate.subject, str(error))
        return Finding("fail", candidate.subject, str(error))
    detail = "; not checked" if adapter.on_hub else f" (rank {adapter.rank})"
    return Finding("ok", candidate.subject, adapter.source + detail)


def _check_distilled_by_engine(settings: Settings, reason: str) -> Finding:
    if settings.lora_scale != 1:
        refusal = plugin_api.distilled_refusal(reason, "the engine would ignore SM_VLLM_LORA_SCALE")
        return Finding("fail", _DISTILLED, refusal)
    return Finding("warn", _DISTILLED, f"Because {reason}, it is left to the engine, which fuses it on few models.")


def _unused(settings: Settings, used: list[str]) -> Iterator[Finding]:
    for folder in settings.adapter_folders:
        unused = [str(path) for path in unused_files(folder, used)]
        if unused:
            yield Finding("ok", "not used", ", ".join(unused))


def _expected_way(settings: Settings, statuses: Mapping[str, FeatureStatus]) -> tuple[LoraWay, str]:
    """Predicts how adapters are applied, and why, from the variables and the model's files.

    A deploy config, or the pipeline itself, may decide otherwise.
    """
    if obstacle := plugin_api.fusing_obstacle(switched_on=settings.fuse_lora, found=statuses):
        return "engine", obstacle
    model = Path(settings.model or "")
    config_keys = _config_keys(model) if (model / "config.json").is_file() else None
    if models.is_language_model((model / "model_index.json").is_file(), config_keys):
        return "engine", "the model is not a diffusers pipeline"
    options = {name.replace("-", "_"): value for name, value in settings.engine_options.items()}
    given = {name for name, value in options.items() if value.lower() != "false"} | _config_keys(model / "transformer")
    if obstacle := plugin_api.weights_obstacle(given.__contains__):
        return "layers", obstacle
    return "fused", ""


def _config_keys(folder: Path) -> set[str]:
    """Returns the keys of the folder's config.json, which show whether a checkpoint draws, or is quantised."""
    try:
        return set(json.loads((folder / "config.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        return set()
