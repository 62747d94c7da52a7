"""Finds the adapters for an artifact, and checks each as the server will find it there."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from omni_sm_serve.adapters.files import weights_files
from omni_sm_serve.adapters.inspection import inspect_adapter
from omni_sm_serve.adapters.layers import ModelLayers
from omni_sm_serve.errors import quoted
from omni_sm_serve.packaging import hub, selection
from omni_sm_serve.packaging.files import CheckedReader, File, PackagingError, Source
from omni_sm_serve.packaging.folder import local_file

FOLDER = "adapters"
_SUFFIX = ".safetensors"
_COPY_BYTES = 32 * 2**20


@dataclass(frozen=True)
class Found:
    """Holds the files that make up one adapter."""

    name: str
    origin: str
    # The files, by their paths under adapters/. A config comes first, as weights alone may load at another strength.
    files: dict[str, File]


def name_of(key: str) -> str | None:
    """Returns the adapter to which a path in an artifact belongs, or None if the path is the model's."""
    folder, _, rest = key.partition("/")
    if folder != FOLDER or not rest:
        return None
    return rest.partition("/")[0] if "/" in rest else re.sub(r"(?i)\.safetensors$", "", rest)


def of_option(option: str) -> Found:
    """Finds the adapter for `[NAME=]PATH`, or for `[NAME=]HUB_ID` with an optional path inside the repository."""
    name, _, place = option.partition("=") if "=" in option and not os.path.exists(option) else ("", "", option)
    path = Path(os.path.abspath(os.path.expanduser(place)))
    name = name or re.sub(r"(?i)\.safetensors$", "", path.name)
    if not (place and re.fullmatch(r"(?!__)\w[^/\\,=]{0,199}", name) and name.isprintable() and name == name.strip()):
        raise PackagingError(f"--adapter {quoted(option, 300)} needs a plain name and a place, as in ink=./my-lora.")
    if os.path.exists(path):
        return _on_disk(name, path, as_folder=True)
    if not (parts := re.fullmatch(r"(\w[\w.-]*/\w[\w.-]*)(?:/(.*))?", place)):
        raise PackagingError(f"The adapter {quoted(place, 300)} is neither on this machine nor a hub id.")
    return _on_hub(name, hub.read_repository(parts[1]), parts[2] or "", as_folder=True)


def of_model(model: Source) -> Iterator[Found]:
    """Finds the adapters in the model's own adapters/, where a folder wins over a file of the same name."""
    inside = [key.split("/") for key in model.files if name_of(key) and not selection.is_litter(key)]
    files = {parts[1][: -len(_SUFFIX)]: parts[1] for parts in inside if parts[1].lower().endswith(_SUFFIX)}
    folders = {parts[1]: parts[1] for parts in inside if len(parts) > 2 and not parts[1].startswith("__")}
    for name, entry in (files | folders).items():
        if model.revision:
            yield _on_hub(name, model, f"{FOLDER}/{entry}", as_folder=name in folders)
        else:
            yield _on_disk(name, Path(model.origin, FOLDER, entry), as_folder=name in folders)


def checked(adapter: Found, layers: ModelLayers, scratch: Path, *, is_for_language_model: bool) -> dict[str, File]:
    """Returns the adapter's files by their paths in the artifact, and raises if the server would refuse them.

    It checks a copy, as names and links decide which expert and which strength an adapter has.
    """
    copies = {f"{FOLDER}/{name}": scratch / name for name in adapter.files}
    for file, copy in zip(adapter.files.values(), copies.values(), strict=True):
        try:
            copy.parent.mkdir(exist_ok=True)
            with copy.open("wb") as written:
                shutil.copyfileobj(CheckedReader(file), written, _COPY_BYTES)
        except OSError as error:
            raise PackagingError(f"Could not copy {file.location} to {scratch}: {error.strerror}.") from None
    entry = scratch / next(iter(adapter.files)).partition("/")[0]
    inspected = inspect_adapter(adapter.name, str(entry), layers, adapter.origin)
    if is_for_language_model:
        inspected.check("engine", "the model is not a diffusers pipeline")
    return {key: local_file(copy) for key, copy in copies.items()}


def _on_disk(name: str, path: Path, *, as_folder: bool) -> Found:
    chosen = _chosen(name, path, str(path), as_folder=as_folder)
    return Found(name, str(path), {key: local_file(file) for key, file in chosen.items()})


def _on_hub(name: str, repository: Source, inside: str, *, as_folder: bool) -> Found:
    """Chooses among empty stand-ins for the files, so that the server's own rules apply before any download."""
    origin = f"{repository.origin}/{inside}".rstrip("/")
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch, repository.origin)
        stand_ins = {root / key: file for key, file in repository.files.items() if not selection.is_litter(key)}
        for path in stand_ins:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
        if not any(path.is_relative_to(root / inside) for path in stand_ins):
            raise PackagingError(f"The hub has no {origin}.")
        chosen = _chosen(name, root / inside, origin, as_folder=as_folder)
    return Found(name, origin, {key: stand_ins[path] for key, path in chosen.items()})


def _chosen(name: str, path: Path, origin: str, *, as_folder: bool) -> dict[str, Path]:
    """Returns the files that the server would read, by their paths under adapters/."""
    try:
        weights = weights_files(path)
    except (OSError, ValueError) as error:
        raise PackagingError(f"The adapter {quoted(name)} in {origin} cannot be used: {error}.") from None
    files = [*filter(None, [weights[0].config]), *(file.path for file in weights)]
    if len(files) == 1 and not as_folder:
        return {path.name: path}
    return {f"{name}/{file.name}": file for file in files}
