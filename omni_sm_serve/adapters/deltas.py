"""Works out what a file's tensors add to a model's parameters, from their shapes and whichever tool named them."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from omni_sm_serve.adapters.strength import Strengths
from omni_sm_serve.errors import quoted

Shapes = Mapping[str, Sequence[int]]
Method = Literal["LoRA", "LoHa", "LoKr"]

# The roles of the tensors in each factor of a method: the whole matrix, or else up, down and a Tucker core.
_FACTORS: dict[Method, tuple[tuple[str, str, str, str], ...]] = {
    "LoRA": (("", "up", "down", "mid"),),
    "LoHa": (("", "hada_w1_a", "hada_w1_b", "hada_t1"), ("", "hada_w2_a", "hada_w2_b", "hada_t2")),
    "LoKr": (("lokr_w1", "lokr_w1_a", "lokr_w1_b", ""), ("lokr_w2", "lokr_w2_a", "lokr_w2_b", "lokr_t2")),
}
_METHOD_OF = {role: method for method, own in _FACTORS.items() for roles in own for role in roles if role}
_NEEDS: dict[Method, str] = {
    "LoRA": "a lora_A and a lora_B of the same rank",
    "LoHa": "hada_w1_a, hada_w1_b, hada_w2_a and hada_w2_b, which must give two matrices of one size",
    "LoKr": "lokr_w1 and lokr_w2, each either whole or as an _a and a _b of the same rank",
}
_ROLES = {
    "down": r"(?:\.lora_A(?:\.\w+)?|[._]lora[._]down|\.lora_linear_layer\.down|(?<=_lora\d)\.down)\.weight|\.lora_A",
    "up": r"(?:\.lora_B(?:\.\w+)?|[._]lora[._]up|\.lora_linear_layer\.up|(?<=_lora\d)\.up)\.weight|\.lora_B",
    "mid": r"\.lora_mid\.weight",
    **{role: rf"\.{role}(?:\.\w+)?" for role, method in _METHOD_OF.items() if method != "LoRA"},
    "magnitudes": r"\.dora_scale|\.magnitude|\.lora_magnitude_vector(?:\.\w+)?(?:\.weight)?",
    "alpha": r"\.alpha",
    "up_bias": r"\.lora_B(?:\.\w+)?\.bias",
    "diff": r"\.diff|\.w_norm",
    "diff_b": r"\.diff_b|\.b_norm",
    "diff_m": r"\.diff_m",
}
_KEY = re.compile("(?P<layer>.+?)(?:{})".format("|".join(f"(?P<{role}>{end})" for role, end in _ROLES.items())))
_UNSUPPORTED = {"OFT": r"\.oft_", "GLoRA": r"\.[ab][12]\.weight$", "IA3": r"\.(on_input|ia3_l)$"}


@dataclass(frozen=True)
class Factor:
    """Names the tensors of one matrix: up @ down, up @ core @ down in Tucker's form, or `up` alone."""

    up: str
    down: str | None = None
    core: str | None = None
    # Beside a core, LoHa and LoKr store `up` with a row for each rank.
    is_up_transposed: bool = False


@dataclass(frozen=True)
class Delta:
    """Describes one term for one parameter: a strength times a product of factors. Keys are those of the file."""

    layer: str
    parameter: Literal["weight", "bias"]
    # The parameter's rows, and the elements in each.
    size: tuple[int, int]
    # Messages name this tensor.
    key: str
    # A LoHa multiplies its two element by element, and a LoKr takes their Kronecker product.
    factors: tuple[Factor, ...] = ()
    method: Method = "LoRA"
    # It is 0 if every factor is stored whole.
    rank: int = 0
    # The strength is also multiplied by this tensor's one value.
    alpha: str | None = None
    strength: float = 1.0
    # A DoRA then scales the adapted weights of each output, or of each input, to the length in this tensor.
    magnitudes: str | None = None
    magnitudes_per_input: bool = False

    @property
    def factor_keys(self) -> list[str]:
        return [key for factor in self.factors for key in (factor.up, factor.down, factor.core) if key]


def size_of(shape: Sequence[int]) -> tuple[int, int]:
    """Returns a parameter's size as a matrix. A convolution is flattened, which is how LoRA adapts it."""
    return (shape[0] if shape else 1), math.prod(shape[1:])


def method_of(key: str) -> str | None:
    """Returns the method whose tensor this is, or None for a tensor that shows none."""
    role = found.lastgroup if (found := _KEY.fullmatch(key)) else None
    return "DoRA" if role == "magnitudes" else _METHOD_OF.get(role or "")


def read_deltas(shapes: Shapes, strengths: Strengths) -> list[Delta]:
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
    deltas = [delta for layer, keys in layers.items() for delta in _deltas(layer, keys, shapes, strengths)]
    strengths.check_patterns(layers)
    return deltas


def _not_lora(key: str) -> str:
    for method, sign in _UNSUPPORTED.items():
        if re.search(sign, key):
            return f"its method is {method} (it has the tensor {key}), which is not supported"
    return f"the tensor {quoted(key, 200)} is not part of a LoRA"


def _deltas(layer: str, keys: dict[str, str], shapes: Shapes, strengths: Strengths) -> Iterator[Delta]:
    def whole(key: str, parameter: Literal["weight", "bias"], layer: str = layer) -> Delta:
        return Delta(layer, parameter, size_of(shapes[key]), key, (Factor(key),))

    if keys.keys() - {"diff", "diff_b", "diff_m"}:
        delta = _with_strength(_product(layer, keys, shapes), keys.get("alpha"), shapes, strengths)
        if key := keys.get("magnitudes"):
            delta = replace(delta, magnitudes=key, magnitudes_per_input=_is_per_input(key, shapes[key], delta.size))
        elif strengths.is_dora(layer):
            raise ValueError(f"its configuration says use_dora, but {delta.key} has no magnitudes")
        yield delta
        if key := keys.get("up_bias"):
            yield replace(whole(key, "bias"), alpha=delta.alpha, strength=delta.strength)
    # These are added as they are. LightX2V's diff_m is for the table that modulates a block.
    if key := keys.get("diff"):
        yield whole(key, "weight")
    if key := keys.get("diff_b"):
        yield whole(key, "bias")
    if key := keys.get("diff_m"):
        yield whole(key, "weight", f"{layer}.modulation")


def _product(layer: str, keys: dict[str, str], shapes: Shapes) -> Delta:
    """Returns the product of a layer's factors, at strength 1."""
    methods = {_METHOD_OF[role]: key for role, key in keys.items() if role in _METHOD_OF}
    if len(methods) > 1:
        raise ValueError(f"{' and '.join(methods.values())} are for one layer, so the file holds two adapters")
    method: Method = next(iter(methods), "LoRA")
    misfit = ValueError(f"{keys.get('up') or methods.get(method) or next(iter(keys.values()))} needs {_NEEDS[method]}")
    factors = []
    for roles in _FACTORS[method]:
        whole, up, down, core = (keys.get(role) for role in roles)
        if whole and not (up or down or core):
            factors.append(Factor(whole))
        elif up and down and not whole:
            factors.append(Factor(up, down, core, is_up_transposed=bool(core) and method != "LoRA"))
        else:
            raise misfit
    sizes = [size for factor in factors if (size := _size(factor, shapes))]
    if len(sizes) < len(factors) or (method == "LoHa" and sizes[0] != sizes[1]):
        raise misfit
    size = (sizes[0][0] * sizes[1][0], sizes[0][1] * sizes[1][1]) if method == "LoKr" else sizes[0]
    rank = max(shapes[factor.down][0] if factor.down else 0 for factor in factors)
    return Delta(layer, "weight", size, factors[0].up, tuple(factors), method, rank)


def _size(factor: Factor, shapes: Shapes) -> tuple[int, int] | None:
    """Returns the size of a factor, or None if its tensors cannot be multiplied."""
    if any(len(shapes[key]) < 2 or 0 in shapes[key] for key in (factor.up, factor.down, factor.core) if key):
        return None
    rows, inner = size_of(shapes[factor.up])[:: -1 if factor.is_up_transposed else 1]
    if factor.down is None:
        return rows, inner
    rank, columns = size_of(shapes[factor.down])
    core = shapes[factor.core] if factor.core else (rank, rank)
    return (rows, columns * math.prod(core[2:])) if tuple(core[:2]) == (inner, rank) else None


def _with_strength(delta: Delta, alpha: str | None, shapes: Shapes, strengths: Strengths) -> Delta:
    if alpha is None:
        return replace(delta, strength=strengths.of(delta.layer, delta.rank))
    if math.prod(shapes[alpha]) != 1:
        raise ValueError(f"{alpha} must be one number")
    # A LoKr of two whole factors has no rank. Its trainers save an alpha, often a huge one, that they never apply.
    return replace(delta, alpha=alpha, strength=1 / delta.rank) if delta.rank else delta


def _is_per_input(key: str, shape: Sequence[int], size: tuple[int, int]) -> bool:
    """Returns whether a DoRA has a magnitude for each input, which LyCORIS stores as a row. Raises for a misfit."""
    count = math.prod(shape)
    # PEFT stores a convolution's as a row too, though they are for its outputs.
    is_row = len(shape) > 1 and shape[1] == count > 1 and (len(shape) == 2 or "lora_magnitude_vector" not in key)
    has_kernel = is_row and len(shape) > 2
    if size[1] % count if has_kernel else size[1 if is_row else 0] != count:
        raise ValueError(f"{key} has the shape {list(shape)}, which does not fit a layer of {size[0]}x{size[1]}")
    return is_row
