"""Works out what goes into an artifact, and checks it. Nothing here calls AWS."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from omni_sm_serve import models
from omni_sm_serve.adapters.files import CONFIG as ADAPTER_CONFIG
from omni_sm_serve.adapters.files import Header, parse_header
from omni_sm_serve.adapters.layers import ModelLayers
from omni_sm_serve.errors import quoted
from omni_sm_serve.packaging import adapters, folder, hub, selection
from omni_sm_serve.packaging.files import File, PackagingError, Source
from omni_sm_serve.progress import Progress

_PIPELINE, _CONFIG = "model_index.json", "config.json"
# The engine learns from these what the model is, so it cannot start without them.
ENTRY_FILES = (_CONFIG, _PIPELINE)
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".onnx", ".nemo")


@dataclass(frozen=True)
class Artifact:
    source: Source
    # The files, by their paths in the artifact.
    model: dict[str, File]
    adapters: dict[str, File]
    # The paths in the source that stay behind, each with the reason.
    left_out: dict[str, str]
    warnings: list[str]

    @property
    def files(self) -> dict[str, File]:
        return self.model | self.adapters


def compose(
    model: str, revision: str | None, more: Sequence[str], keep: Sequence[str], scratch: Path, report: Progress
) -> Artifact:
    """Returns the artifact for a model and the options --adapter and --keep. Adapters are copied to `scratch`."""
    source = _source(model, revision)
    report(f"Checking {source.origin}" + (f" at {source.revision[:12]} on the hub" if source.revision else ""))
    configs = {name: source.files[name].json() for name in ENTRY_FILES if name in source.files}
    family, _ = models.of_pipeline(str(configs.get(_PIPELINE, {}).get("_class_name")))
    own = [name for name in source.files if not adapters.name_of(name)]
    left_out = _but_kept(selection.left_out(own, family.redundant_files), own, keep)
    files = {name: source.files[name] for name in own if name not in left_out}
    found = [*adapters.of_model(source), *map(adapters.of_option, more)]
    _check_is_model(source, files, found)
    if not source.revision:
        for file in files.values():
            folder.check_whole(Path(file.location))

    layers = _layers(files) if found else ModelLayers()
    is_language_model = models.is_language_model(_PIPELINE in configs, configs.get(_CONFIG))
    adapter_files: dict[str, File] = {}
    for adapter in found:
        report(f"Checking the adapter {adapter.name}")
        adapter_files |= adapters.checked(adapter, layers, scratch, is_for_language_model=is_language_model)
    used = {file.location for adapter in found for file in adapter.files.values()}
    unused = (name for name, file in source.files.items() if adapters.name_of(name) and file.location not in used)
    left_out |= dict.fromkeys(unused, "no part of an adapter")
    return Artifact(source, files, adapter_files, left_out, _warnings(source, files))


def _source(model: str, revision: str | None) -> Source:
    path = os.path.expanduser(model)
    if os.path.isdir(path):
        if revision:
            raise PackagingError(f"--revision is for a model on the hub, and {model} is a folder.")
        return folder.read_folder(Path(path))
    if os.path.isfile(path) or "://" in model:
        raise PackagingError(f"The model must be a folder, a hub id or a short name, and not {quoted(model, 300)}.")
    if "/" not in models.hub_id(model):
        raise PackagingError(
            f"{quoted(model)} is no folder, no hub id such as ORG/NAME, and none of these short names: "
            f"{', '.join(sorted(models.presets()))}."
        )
    return hub.read_repository(models.hub_id(model), revision)


def _but_kept(left_out: dict[str, str], names: list[str], keep: Sequence[str]) -> dict[str, str]:
    for pattern in keep:
        if not any(fnmatchcase(name, pattern) for name in names):
            raise PackagingError(f"--keep {quoted(pattern)} matches no file. It takes a pattern such as 'assets/*'.")
    kept = {name for name in names for pattern in keep if fnmatchcase(name, pattern) and not selection.is_litter(name)}
    return {name: reason for name, reason in left_out.items() if name not in kept}


def _check_is_model(source: Source, files: dict[str, File], found: list[adapters.Found]) -> None:
    if ADAPTER_CONFIG in files and not files.keys() & ENTRY_FILES:
        raise PackagingError(f"{source.origin} is an adapter. Name its base model, and give it to --adapter.")
    if (files or not found) and not any(name.lower().endswith(_WEIGHTS) for name in files):
        raise PackagingError(f"{source.origin} holds no weights, so it is not a model.")
    for name, count in Counter(adapter.name for adapter in found).items():
        if count > 1:
            raise PackagingError(f"{count} adapters are called {quoted(name)}. Rename one with --adapter NAME=PATH.")


def _layers(files: dict[str, File]) -> ModelLayers:
    root = Path("model")

    def header_of(path: Path) -> Header:
        file = files[path.relative_to(root).as_posix()]
        with file.open() as stream:
            return parse_header(stream, file.size, path.name)

    return ModelLayers.of_files(root, [root / name for name in files], header_of)


def _warnings(source: Source, files: dict[str, File]) -> list[str]:
    warnings = []
    if files and not files.keys() & ENTRY_FILES:
        warnings.append(
            f"{source.origin} has neither {_CONFIG} nor {_PIPELINE} at its top, so the engine may not recognise it."
        )
    for name in (name for name in files if name.endswith(".safetensors.index.json")):
        shards = files[name].json().get("weight_map")
        listed = (
            {os.path.join(os.path.dirname(name), str(it)) for it in shards.values()} if type(shards) is dict else ()
        )
        if missing := sorted(shard for shard in listed if shard not in files):
            warnings.append(f"{name} lists {missing[0]}, which is missing. Was the download complete?")
    return warnings
