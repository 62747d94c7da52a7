"""Finds the files that make up an adapter, and detects changes to them. A bad file raises ValueError."""

import contextlib
import hashlib
import json
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from omni_sm_serve.adapters.experts import Expert, expert_in_pair, expert_of_file, expert_of_folder

CONFIG = "adapter_config.json"
PEFT_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin", "adapter_model.pt")  # in the engine's order
_STANDARD_WEIGHTS = (*PEFT_WEIGHTS, "pytorch_lora_weights.safetensors", "pytorch_lora_weights.bin")
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_CHUNK_BYTES = 2**20


@dataclass(frozen=True)
class WeightsFile:
    path: Path
    expert: Expert | None
    config: Path | None

    @property
    def is_pickle(self) -> bool:
        return self.path.suffix in (".bin", ".pt")


class Tensor(NamedTuple):
    dtype: str
    shape: list[int]
    # Where its bytes are in the file.
    span: range


class Header(NamedTuple):
    tensors: dict[str, Tensor]
    metadata: dict[str, str]


def resolved(path: str) -> str:
    """Returns the path with its links resolved, except a last one that is a file or names an expert.

    A cache keeps a file under its hash, so only the link's name and its neighbours say what it is.
    """
    link = Path(path)
    if os.path.isfile(path) or expert_of_folder(link.name):
        return os.path.join(os.path.realpath(link.parent), link.name)
    return os.path.realpath(path)


def weights_files(path: Path, label: str | None = None) -> list[WeightsFile]:
    """Returns the adapter's weights: one file, or one for each expert.

    `label` stands in for the folder's name where that is only a hash.
    """
    if path.is_file():
        return [_only_file(path, _own_folder(path))]
    if not path.is_dir():
        raise ValueError("that is not a directory or a file")
    files = [path / name for name in _STANDARD_WEIGHTS if (path / name).is_file()][:1]
    files = files or sorted(file for file in path.glob("[!.]*") if file.suffix.lower() == ".safetensors")
    if not files:
        raise ValueError(f"there is no {PEFT_WEIGHTS[0]}, and no other safetensors file")
    if len(files) == 1:
        return [_only_file(files[0], label or path.name)]
    high, low = ([file for file in files if expert_in_pair(file.stem) == expert] for expert in ("high", "low"))
    if len(files) != 2 or not (high and low):
        raise ValueError(
            f"it holds several adapters ({', '.join(file.name for file in files[:4])}); keep one, or one with 'high' "
            "and one with 'low' in its name for Wan 2.2's experts"
        )
    return [WeightsFile(high[0], "high", _config_in(path)), WeightsFile(low[0], "low", _config_in(path))]


def _only_file(file: Path, folder_name: str | None) -> WeightsFile:
    """Finds the expert and the config of a single file, from its own path or else from its link's target.

    `folder_name` is None if the folder is not the file's own.
    """
    target = file.resolve()
    expert, config = None, None
    for path, folder in ((file, folder_name), (target, _own_folder(target))):
        expert = expert or expert_of_file(path.stem) or expert_of_folder(folder or "")
        if folder is not None:
            config = config or _config_in(path.parent)
    if config is None and (file.name in PEFT_WEIGHTS or target.name in PEFT_WEIGHTS):
        raise ValueError(f"there is no {CONFIG}, which holds the strength of {file.name}")
    return WeightsFile(file, expert, config)


def _own_folder(file: Path) -> str | None:
    return file.parent.name if file.name in _STANDARD_WEIGHTS else None


def _config_in(folder: Path) -> Path | None:
    return folder / CONFIG if (folder / CONFIG).is_file() else None


def used_files(path: str) -> list[Path]:
    """Returns the adapter's weights and configs, or [] for a hub id and for anything that is not an adapter."""
    try:
        files = weights_files(Path(path))
    except (OSError, ValueError):
        return []
    return [used for file in files for used in (file.path, file.config) if used]


def unused_files(folder: Path, adapters: list[str]) -> Iterator[Path]:
    """Yields the entries of the folder, and of the adapters in it, that none of these adapters uses."""
    used = {file.resolve() for path in adapters for file in used_files(path)}
    for entry in sorted(folder.glob("*")):
        inside = sorted(entry.glob("*"))
        holds_adapter = any(file.resolve() in used for file in inside)
        yield from (file for file in (inside if holds_adapter else [entry]) if file.resolve() not in used)


def cache_id(path: str) -> int:
    """Returns an id that changes whenever the adapter's files do."""
    identity: list[object] = [path]
    for file in used_files(path):
        with contextlib.suppress(OSError):
            stat = os.stat(file)
            identity += [file.name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
    return id_of(repr(identity))


def id_of(text: str) -> int:
    """Hashes the text to a positive int64, as the engine needs."""
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8]) >> 1 or 1


def read_header(file: Path) -> Header:
    with file.open("rb") as stream:
        return parse_header(stream, file.stat().st_size, file.name)


def parse_header(stream: BinaryIO, size: int, name: str) -> Header:
    """Reads a safetensors header, which is eight bytes of length and then JSON, and verifies the file's size."""
    length = int.from_bytes(stream.read(8), "little")
    try:
        header: dict[str, Any] = json.loads(stream.read(length) if length <= min(size, _MAX_HEADER_BYTES) else b"")
        metadata = dict(header.pop("__metadata__", None) or {})
        tensors = {key: _tensor(entry, 8 + length) for key, entry in header.items()}
        end = max((tensor.span.stop for tensor in tensors.values()), default=8 + length)
    except (ValueError, LookupError, TypeError, AttributeError):
        raise ValueError(f"{name} is not a safetensors file (is it a Git LFS pointer?)") from None
    if end != size:
        raise ValueError(f"{name} has {size:,} bytes where its header says {end:,}; copy it again")
    return Header(tensors, metadata)


def _tensor(entry: dict[str, Any], start: int) -> Tensor:
    first, last = entry["data_offsets"]
    return Tensor(entry["dtype"], list(map(int, entry["shape"])), range(start + first, start + last))


def is_zero(file: Path, tensor: Tensor) -> bool:
    """Returns whether a tensor of floating-point numbers is all zero, whatever their signs."""
    width = max(1, len(tensor.span) // max(1, math.prod(tensor.shape)))
    with file.open("rb") as stream:
        for start in tensor.span[::_CHUNK_BYTES]:
            stream.seek(start)
            data = stream.read(min(_CHUNK_BYTES, tensor.span.stop - start))
            if data.count(0) + data[width - 1 :: width].count(0x80) < len(data):
                return False
    return True
