"""Maps a delta to the model's parameters. Dots and underscores count alike, as kohya's names have no dots."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from omni_sm_serve.adapters.deltas import Delta, Shapes, size_of
from omni_sm_serve.adapters.experts import Expert, no_expert
from omni_sm_serve.models import families

DENOISERS = ("transformer", "transformer_2", "unet")

_WRAPPERS = re.compile(
    r"(base_model_model_|(model_)?diffusion_model_|lora_unet_|lora_(?=transformer_)|lycoris_|_orig_mod_)*"
)
_DENOISER_PREFIX = re.compile(r"^(transformer|unet)_(_orig_mod_)?")
_BLOCK_NUMBER = re.compile(r"(?<=blocks_)\d+(?!.*blocks_\d)")
# The components that a prefix can mean, in order. FLUX's T5 is the second encoder, and the third to kohya.
_TEXT_ENCODERS = {
    re.compile(r"lora_te1?_|text_encoders_clip_l_transformer_"): ("text_encoder",),
    re.compile(r"lora_te2_|text_encoders_clip_g_transformer_"): ("text_encoder_2",),
    re.compile(r"lora_te3_|text_encoders_t5xxl_transformer_"): ("text_encoder_3", "text_encoder_2"),
}


def _flat(name: str) -> str:
    # transformers 5 dropped CLIP's inner text_model.
    return name.replace(".", "_").replace("_text_model_", "_")


_ORIGINAL = [
    {_flat(name): parts.split() for name, parts in table.items()}
    for family in families()
    for table in family.original_layer_names
]
_OPTIONAL = [{_flat(name): [usual] for name, usual in family.optional_layers.items()} for family in families()]


@dataclass(frozen=True)
class Portion:
    """Names the rows of a delta that go to one parameter."""

    parameter: str
    rows: slice
    # diffusers keeps the shift and the scale of a last modulation in the other order.
    halves_swapped: bool = False


class Names:
    """Looks up a model's parameters by the layer names of any tool.

    `shapes` has every parameter under its component, as in `transformer.blocks.0.attn1.to_q.weight`.
    """

    def __init__(self, shapes: Shapes, *, has_experts: bool = False, prefixes: Sequence[str] = ()) -> None:
        """`has_experts` is for a model with two experts, of which only one may have been loaded.

        `prefixes` are further names by which adapters know the denoiser.
        """
        self._prefixes = [f"{_flat(prefix)}_" for prefix in prefixes]
        self._sizes = {name: size_of(shape) for name, shape in shapes.items()}
        self._by_flat = {_flat(name): name for name in shapes}
        components = {name.partition(".")[0] for name in shapes}
        self.denoisers = [name for name in DENOISERS if name in components]
        self.has_experts = has_experts or "transformer_2" in components

    def denoiser_for(self, expert: Expert | None, deltas: list[Delta]) -> str:
        """Returns the denoiser that a file means by `transformer` or by no prefix.

        A file that names `transformer_2` itself covers both experts, so `expert` does not apply to it. Raises if
        the file could be for either expert.
        """
        if any("transformer_2." in delta.layer for delta in deltas):
            return "transformer"
        if self.has_experts and expert:
            return "transformer" if expert == "high" else "transformer_2"
        if self.has_experts and not all(_is_for_text_encoder(delta) for delta in deltas):
            raise no_expert()
        return self.denoisers[0]

    def portions(self, delta: Delta, denoiser: str) -> list[Portion]:
        """Returns where the delta's rows go, or [] if the model has no such layer. Raises if the size differs."""
        name = self._unwrapped(delta)
        for layer in _native_candidates(name, denoiser):
            if parameter := self._parameter(layer, delta):
                return self._split(delta, [parameter])
        for layers in _look_up(_ORIGINAL, name, denoiser):
            parameters = [self._parameter(layer, delta) for layer in layers]
            if all(parameters):
                swapped = name.endswith("adaLN_modulation_1") and self._is_shift_and_scale(layers[0])
                return [replace(portion, halves_swapped=swapped) for portion in self._split(delta, parameters)]
        return []

    def is_harmless(self, delta: Delta, denoiser: str, is_zero: Callable[[str], bool]) -> bool:
        """Returns whether a delta that has no place can be left out: its layer is optional, or it changes nothing."""
        if any(f"{usual}.weight" in self._sizes for (usual,) in _look_up(_OPTIONAL, self._unwrapped(delta), denoiser)):
            return True
        return not delta.magnitudes and any(map(is_zero, delta.factor_keys))

    def _unwrapped(self, delta: Delta) -> str:
        name = _WRAPPERS.sub("", _flat(delta.layer), count=1)
        return next((name.removeprefix(prefix) for prefix in self._prefixes if name.startswith(prefix)), name)

    def _is_shift_and_scale(self, layer: str) -> bool:
        """Returns whether a modulation has only a shift and a scale. Those with gates as well keep their order."""
        outputs, inputs = self._sizes[f"{layer}.weight"]
        return outputs == 2 * inputs

    def _parameter(self, layer: str, delta: Delta) -> str:
        name = self._by_flat.get(_flat(f"{layer}.{delta.parameter}"))
        if name is None and delta.parameter == "weight":  # a table that belongs to no layer
            name = self._by_flat.get(_flat(layer))
        return name or ""

    def _split(self, delta: Delta, parameters: list[str]) -> list[Portion]:
        sizes = [self._sizes[name] for name in parameters]
        rows, columns = sum(size[0] for size in sizes), sizes[0][1]
        if delta.size != (rows, columns):
            raise ValueError(
                f"it was made for another model: the layer of {delta.key} is {delta.size[0]}x{delta.size[1]} there "
                f"and {rows}x{columns} here"
            )
        portions, start = [], 0
        for name, (own_rows, _) in zip(parameters, sizes, strict=True):
            portions.append(Portion(name, slice(start, start + own_rows)))
            start += own_rows
        return portions


def _is_for_text_encoder(delta: Delta) -> bool:
    return _WRAPPERS.sub("", _flat(delta.layer), count=1).startswith(("text_encoder", "lora_te"))


def _native_candidates(name: str, denoiser: str) -> Iterator[str]:
    """Yields the layers that the name could mean in the model's own naming, the likeliest first."""
    for prefix, components in _TEXT_ENCODERS.items():
        if found := prefix.match(name):
            yield from (f"{component}_{name[found.end() :]}" for component in components)
    yield from (f"{denoiser}_{name}", f"{denoiser}_{_DENOISER_PREFIX.sub('', name)}", name)


def _look_up(tables: list[dict[str, list[str]]], name: str, denoiser: str) -> Iterator[list[str]]:
    """Yields, for each of the families' tables that has the name, the denoiser's layers that it lists."""
    inner = _DENOISER_PREFIX.sub("", name)
    number = _BLOCK_NUMBER.search(inner)
    template = _BLOCK_NUMBER.sub("#", inner)
    for table in tables:
        # In SDXL, a layer outside the inner blocks has only the number that is part of its name.
        if parts := table.get(template) or table.get(inner):
            yield [f"{denoiser}.{part.replace('#', number[0] if number else '')}" for part in parts]


def no_place(delta: Delta) -> ValueError:
    return ValueError(f"the model has no place for the tensor {delta.key}; it may have been made for another model")
