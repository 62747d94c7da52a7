"""Works out what a file's tensors add to a model's parameters, from their shapes and whichever tool named them."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from omni_sm_serve.adapters.strength import Strengths
from omni_sm_serve.errors import quoted

Shapes = Mapping[str, Sequence[int]]

_ROLES = {
    "down": r"(?:\.lora_A(?:\.\w+)?|[._]lora[._]down|\.lora_linear_layer\.down|(?<=_lora\d)\.down)\.weight|\.lora_A",
    "up": r"(?:\.lora_B(?:\.\w+)?|[._]lora[._]up|\.lora_linear_layer\.up|(?<=_lora\d)\.up)\.weight|\.lora_B",
    "alpha": r"\.alpha",
    "up_bias": r"\.lora_B(?:\.\w+)?\.bias",
    "diff": r"\.diff",
    "diff_b": r"\.diff_b",
    "diff_m": r"\.diff_m",
}
_KEY = re.compile("(?P<layer>.+?)(?:{})".format("|".join(f"(?P<{role}>{end})" for role, end in _ROLES.items())))
_OTHER_METHODS = {
    "DoRA": re.compile(r"dora_scale|lora_magnitude_vector|\.magnitude$"),
    "LyCORIS adapter": re.compile(r"\.(hada_|lokr_|oft_|lora_mid\.|[ab][12]\.weight$|[wb]_norm$|on_input$)"),
}


@dataclass(frozen=True)
class Delta:
    """Describes one term for one parameter: strength * key, or strength * key @ down. Keys are those of the file."""

    layer: str
    parameter: Literal["weight", "bias"]
    # The parameter's rows, and the elements in each.
    size: tuple[int, int]
    key: str
    down: str | None = None
    # The strength is also multiplied by this tensor's one value.
    alpha: str | None = None
    strength: float = 1.0


def size_of(shape: Sequence[int]) -> tuple[int, int]:
    """Returns a parameter's size as a matrix. A convolution is flattened, which is how LoRA adapts it."""
    return (shape[0] if shape else 1), math.prod(shape[1:])


def read_deltas(shapes: Shapes, strength_of: Strengths) -> list[Delta]:
    """Returns the deltas of a file. Raises ValueError unless every tensor belongs to one."""
    layers: dict[str, dict[str, str]] = {}
    for key in shapes:
        found = _KEY.fullmatch(key)
        if found is None or found.lastgroup is None:
            raise ValueError(_not_lora(key))
        first = layers.setdefault(found["layer"], {}).setdefault(found.lastgroup, key)
        if first != key:
            raise ValueError(f"{first} and {key} are the same matrix, so the file holds two adapters")
    if not layers:
        raise ValueError("it holds no tensors")
    return [delta for layer, keys in layers.items() for delta in _deltas(layer, keys, shapes, strength_of(layer))]


def _not_lora(key: str) -> str:
    for method, sign in _OTHER_METHODS.items():
        if sign.search(key):
            return f"it is a {method} (it has the tensor {key}), which is not supported"
    return f"the tensor {quoted(key, 200)} is not part of a LoRA"


def _deltas(layer: str, keys: dict[str, str], shapes: Shapes, configured: float | None) -> Iterator[Delta]:
    if keys.keys() & {"down", "up", "alpha", "up_bias"}:
        yield from _low_rank(layer, keys, shapes, configured)
    # These are added as they are. LightX2V's diff_m is for the table that modulates a block.
    if key := keys.get("diff"):
        yield Delta(layer, "weight", size_of(shapes[key]), key)
    if key := keys.get("diff_b"):
        yield Delta(layer, "bias", size_of(shapes[key]), key)
    if key := keys.get("diff_m"):
        yield Delta(f"{layer}.modulation", "weight", size_of(shapes[key]), key)


def _low_rank(layer: str, keys: dict[str, str], shapes: Shapes, configured: float | None) -> Iterator[Delta]:
    down, up, alpha = keys.get("down"), keys.get("up"), keys.get("alpha")
    if not (down and up and _can_multiply(shapes[up], shapes[down])):
        raise ValueError(f"{up or down or next(iter(keys.values()))} needs a lora_A and a lora_B of the same rank")
    rank, columns = size_of(shapes[down])
    if alpha is None:
        strength = 1.0 if configured is None else configured
    elif math.prod(shapes[alpha]) == 1:
        strength = 1 / rank
    else:
        raise ValueError(f"{alpha} must be one number")
    yield Delta(layer, "weight", (shapes[up][0], columns), up, down, alpha, strength)
    if bias := keys.get("up_bias"):
        yield Delta(layer, "bias", size_of(shapes[bias]), bias, None, alpha, strength)


def _can_multiply(up: Sequence[int], down: Sequence[int]) -> bool:
    return len(up) >= 2 and len(down) >= 2 and size_of(up)[1] == down[0] > 0
