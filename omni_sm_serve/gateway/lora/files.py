"""An adapter on disk: its identity, and what can be checked without torch."""

import hashlib
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omni_sm_serve.errors import BadRequestError, quoted

CONFIG = "adapter_config.json"
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin", "adapter_model.pt")  # in the engine's order
_MAX_RANK = 512
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_MATRIX = re.compile(r"(.+)\.lora_(?:embedding_)?([AB])(?:\.weight)?")
_BLOCK = re.compile(r"(?:^|\.)(\w+\.\d+)\.")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@dataclass(frozen=True)
class Adapter:
    name: str
    path: str
    # The engine's cache key. It changes with the files, so that new weights are loaded.
    id: int
    rank: int = 0
    # The engine recompiles for each new set of these.
    targets: frozenset[str] = frozenset()


def cache_id(path: str) -> int:
    identity: list[object] = [path]
    for name in (CONFIG, *_WEIGHTS):
        try:
            stat = os.stat(f"{path}/{name}")
        except OSError:
            continue
        identity += [name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
        if name != CONFIG:
            break
    return int.from_bytes(hashlib.sha256(repr(identity).encode()).digest()[:8]) >> 1 or 1  # a positive int64


def inspect_adapter(name: str, path: str, model_blocks: frozenset[str]) -> Adapter:
    """Checks a PEFT directory. A hub id has no files to check, and is left to the warm-up."""
    if _HUB_ID.fullmatch(path):
        return Adapter(name, path, cache_id(path))
    path = os.path.realpath(path)
    identity = cache_id(path)
    try:
        rank = _check_config(Path(path))
        modules = _check_weights(Path(path))
        blocks = {block[1] for module in modules if (block := _BLOCK.search(module))}
        if model_blocks and (foreign := sorted(blocks - model_blocks)):
            raise ValueError(f"it was made for another model: this one has no block {', '.join(foreign[:3])}")
    except (OSError, ValueError) as error:
        raise BadRequestError(f"The adapter {quoted(name)} in {path} cannot be used: {error}.", param="lora") from None
    return Adapter(name, path, identity, rank, frozenset(modules))


def _check_config(folder: Path) -> int:
    if not folder.is_dir():
        raise ValueError("that is not a directory")
    if not (folder / CONFIG).is_file():
        raise ValueError(f"there is no {CONFIG}, and the engine takes only PEFT directories")
    try:
        config = json.loads((folder / CONFIG).read_text(encoding="utf-8"))
    except ValueError as error:
        raise ValueError(f"{CONFIG} is not JSON in plain UTF-8 ({error})") from None
    if missing := [
        key for key in ("r", "lora_alpha", "target_modules") if not isinstance(config, dict) or key not in config
    ]:
        raise ValueError(f"{CONFIG} lacks {', '.join(missing)}")
    rank = config["r"]
    if type(rank) is not int or not 1 <= rank <= _MAX_RANK:
        raise ValueError(f"its rank r is {rank!r}, and the engine takes 1 to {_MAX_RANK}")
    if str(config.get("peft_type", "LORA")).upper() != "LORA":
        raise ValueError(f"its peft_type is {config['peft_type']!r}, not LORA")
    if config.get("use_dora") or config.get("modules_to_save") or config.get("bias") not in (None, "none"):
        raise ValueError("the engine supports none of use_dora, modules_to_save and bias")
    return rank


def _check_weights(folder: Path) -> set[str]:
    """Returns the layers that the adapter changes."""
    weights = next((folder / name for name in _WEIGHTS if (folder / name).is_file()), None)
    if weights is None:
        raise ValueError(f"there is no {_WEIGHTS[0]}")
    if weights.suffix != ".safetensors":
        return set()  # only torch can read it
    ranks: dict[str, dict[str, int]] = {}
    for key, shape in read_shapes(weights).items():
        if (matrix := _MATRIX.fullmatch(key)) and len(shape) >= 2:
            ranks.setdefault(matrix[1], {})[matrix[2]] = shape[0 if matrix[2] == "A" else 1]
    if not ranks:
        raise ValueError(f"{weights.name} has no tensors named lora_A and lora_B; convert it to PEFT's format")
    for module, pair in ranks.items():
        if pair.get("A") != pair.get("B"):
            raise ValueError(f"{module} needs a lora_A and a lora_B of the same rank")
    return set(ranks)


def read_shapes(file: Path) -> dict[str, list[int]]:
    """Reads a safetensors header: eight bytes of length, then JSON."""
    size = file.stat().st_size
    with file.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        try:
            header: dict[str, Any] = json.loads(stream.read(length) if length <= min(size, _MAX_HEADER_BYTES) else b"")
            header.pop("__metadata__", None)
            shapes = {key: [int(side) for side in tensor["shape"]] for key, tensor in header.items()}
            end = 8 + length + max((tensor["data_offsets"][1] for tensor in header.values()), default=0)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise ValueError(f"{file.name} is not a safetensors file (is it a Git LFS pointer?)") from None
    if end != size:
        raise ValueError(f"{file.name} has {size:,} bytes where its header says {end:,}; copy it again")
    return shapes


def read_model_blocks(model: str | None) -> frozenset[str]:
    """Names such as `transformer_blocks.3`. Empty where the denoiser's weights are not local safetensors."""
    if not model or not os.path.isdir(model):
        return frozenset()
    root = Path(model)
    files = [*root.glob("*.safetensors"), *root.glob("*/*.safetensors")]
    files = [file for file in files if not (file.parent / CONFIG).exists()]
    if not any(file.parent == root or file.parent.name.startswith(("transformer", "unet", "dit")) for file in files):
        return frozenset()
    try:
        return frozenset(block[1] for file in files for key in read_shapes(file) if (block := _BLOCK.search(key)))
    except (OSError, ValueError):
        return frozenset()  # the engine reports a broken model better than we could
