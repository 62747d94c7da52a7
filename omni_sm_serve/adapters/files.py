"""An adapter on disk: its identity, and what can be checked without torch."""

import hashlib
import json
import math
import os
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omni_sm_serve.adapters.layers import CONFIG, PEFT_PREFIX, ModelLayers, Size, check_names, former_name, read_tensors
from omni_sm_serve.errors import BadRequestError, quoted
from omni_sm_serve.protocol.values import each

_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin", "adapter_model.pt")  # in the engine's order
_MAX_RANK = 512
_MATRIX = re.compile(r"(.+)\.lora_(?:embedding_)?([AB])(?:\.weight)?")
_PLAIN_NAME = re.compile(r"[\w.]+")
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

    @property
    def on_hub(self) -> bool:
        return not os.path.isabs(self.path)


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


def inspect_adapter(name: str, path: str, model: ModelLayers) -> Adapter:
    """Checks a PEFT directory. A hub id has no files to check, and is left to the warm-up."""
    if _HUB_ID.fullmatch(path):
        return Adapter(name, path, cache_id(path), targets=frozenset([path]))
    path = os.path.realpath(path)
    identity = cache_id(path)
    try:
        config = _check_config(Path(path))
        layers = _check_weights(Path(path))
        model.check_fit(layers)
        _check_one_strength(config, layers)
        check_names(layers)
    except (OSError, ValueError) as error:
        raise BadRequestError(f"The adapter {quoted(name)} in {path} cannot be used: {error}.", param="lora") from None
    # The engine wraps the layers that the config names, and fills those that have tensors.
    wrapped = map(str, each(config["target_modules"]))
    return Adapter(name, path, identity, config["r"], frozenset([*wrapped, *layers]))


def _check_config(folder: Path) -> dict[str, Any]:
    if not folder.is_dir():
        raise ValueError("that is not a directory")
    if not (folder / CONFIG).is_file():
        raise ValueError(f"there is no {CONFIG}, and the engine takes only PEFT directories")
    try:
        config: dict[str, Any] = json.loads((folder / CONFIG).read_text(encoding="utf-8"))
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
    return config


def _check_one_strength(config: dict[str, Any], layers: Collection[str]) -> None:
    """The engine scales every layer by lora_alpha over r, whatever the config says for single layers."""
    alphas, ranks = (config.get(key) or {} for key in ("alpha_pattern", "rank_pattern"))
    power = 0.5 if config.get("use_rslora") else 1
    try:
        alpha_of, rank_of = _by_pattern(alphas, config["lora_alpha"]), _by_pattern(ranks, config["r"])
        common = config["lora_alpha"] / config["r"] ** power
        names = [name.removeprefix(PEFT_PREFIX) for name in layers] or [*alphas, *ranks]
        odd = [name for name in names if not math.isclose(alpha_of(name) / rank_of(name) ** power, common)]
    except (TypeError, AttributeError, ArithmeticError, RecursionError, re.error):
        raise ValueError(
            "lora_alpha must be a number, and alpha_pattern and rank_pattern must map patterns to positive numbers"
        ) from None
    if odd:
        raise ValueError(
            f"alpha_pattern or rank_pattern gives {odd[0]} a strength of its own, which the engine would ignore; "
            "multiply that into the layer's lora_B and remove the patterns"
        )


def _by_pattern(values: dict[str, float], default: float) -> Callable[[str], float]:
    """PEFT gives a layer the value of the first pattern that matches the end of its name."""
    if not values:
        return lambda _: default
    order = {key: place for place, key in enumerate(values.keys())}
    # Hundreds of plain names are common, and too slow to search for one by one.
    patterns = {key: re.compile(rf"(?:^|\.)(?:{key})$") for key in values if not _PLAIN_NAME.fullmatch(key)}

    def value_of(layer: str) -> float:
        names = {layer, former_name(layer)}  # the tensors may have been renamed, and the patterns not
        endings = (name.split(".", cut)[-1] for name in names for cut in range(name.count(".") + 1))
        keys = [key for key in endings if key in values]
        keys += [key for key, pattern in patterns.items() if any(map(pattern.search, names))]
        return values[min(keys, key=order.__getitem__)] if keys else default

    return value_of


def _check_weights(folder: Path) -> dict[str, Size]:
    """Returns the layers that the adapter changes."""
    weights = next((folder / name for name in _WEIGHTS if (folder / name).is_file()), None)
    if weights is None:
        raise ValueError(f"there is no {_WEIGHTS[0]}")
    if weights.suffix != ".safetensors":
        return {}  # only torch can read it
    tensors = read_tensors(weights)
    pairs: dict[str, dict[str, list[int]]] = {}
    for key, (_, shape) in tensors.items():
        if (matrix := _MATRIX.fullmatch(key)) and len(shape) >= 2:
            pairs.setdefault(matrix[1], {})[matrix[2]] = shape
    if not pairs:
        raise ValueError(
            f"{weights.name} has tensors such as {quoted(next(iter(tensors), ''))}, and none that ends in "
            "lora_A.weight or lora_B.weight; convert it to PEFT's format"
        )
    for layer, pair in pairs.items():
        if len(pair) < 2 or pair["A"][0] != pair["B"][1]:
            raise ValueError(f"{layer} needs a lora_A and a lora_B of the same rank")
    return {layer: (pair["B"][0], pair["A"][1]) for layer, pair in pairs.items()}
