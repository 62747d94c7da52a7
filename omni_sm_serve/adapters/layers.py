"""The tensors of an adapter or a model, from safetensors headers alone, and whether the one fits the other."""

import json
import os
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

CONFIG = "adapter_config.json"
PEFT_PREFIX = "base_model.model."
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_BLOCK = re.compile(r"(?:^|\.)(\w+\.\d+)\.")
_DENOISERS = ("transformer", "unet", "dit")
# Layers that the engine renames but for their last word, which is all that 0.28 checks. It would load an adapter for
# them and leave them out. With each, all the renames of its models: Wan and Helios, then SDXL.
_RENAMED = {
    re.compile(r"\.ffn\.net\.0\.proj$"): {"ffn.net.0": "ffn.net_0", "ffn.net.2": "ffn.net_2", "to_out.0": "to_out"},
    re.compile(r"\.attentions\..+\.ff\.net\.0\.proj$"): {"ff.net.0": "ff.geglu", "ff.net.2": "ff.out_proj"},
}

# A layer's outputs and inputs.
Size = tuple[int, int]


class Tensor(NamedTuple):
    dtype: str
    shape: list[int]


def read_tensors(file: Path) -> dict[str, Tensor]:
    """Reads a safetensors header: eight bytes of length, then JSON."""
    size = file.stat().st_size
    with file.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        try:
            header: dict[str, Any] = json.loads(stream.read(length) if length <= min(size, _MAX_HEADER_BYTES) else b"")
            header.pop("__metadata__", None)
            tensors = {key: Tensor(entry["dtype"], list(map(int, entry["shape"]))) for key, entry in header.items()}
            end = 8 + length + max((entry["data_offsets"][1] for entry in header.values()), default=0)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise ValueError(f"{file.name} is not a safetensors file (is it a Git LFS pointer?)") from None
    if end != size:
        raise ValueError(f"{file.name} has {size:,} bytes where its header says {end:,}; copy it again")
    return tensors


def check_names(adapted: Collection[str]) -> None:
    for pattern, renames in _RENAMED.items():
        if name := next(filter(pattern.search, adapted), None):
            changes = ", ".join(f"{former} to {own}" for former, own in renames.items())
            raise ValueError(
                f"the engine has another name for {name}, and would leave it out; "
                f"in the tensors' names and in {CONFIG}, change {changes}"
            )


def former_name(layer: str) -> str:
    """What diffusers calls a layer that has been given the engine's name."""
    for renames in _RENAMED.values():
        for former, own in renames.items():
            if layer.endswith((f".{own}", f".{own}.proj")):
                return former.join(layer.rsplit(own, 1))
    return layer


@dataclass
class ModelLayers:
    """Empty, and so fitting every adapter, where the denoiser's weights are not local safetensors."""

    # Names such as `transformer_blocks.3`. The engine renames some layers, but no blocks.
    blocks: set[str] = field(default_factory=set)
    sizes: dict[str, Size] = field(default_factory=dict)

    @classmethod
    def read(cls, model: str | None) -> Self:
        layers = cls()
        if not model or not os.path.isdir(model):
            return layers
        root = Path(model)
        files = [*root.glob("*.safetensors"), *root.glob("*/*.safetensors")]
        files = [file for file in files if not (file.parent / CONFIG).exists()]
        denoiser = [file for file in files if file.parent == root or file.parent.name.startswith(_DENOISERS)]
        try:
            for file in files if denoiser else ():
                tensors = read_tensors(file)
                layers.blocks.update(block[1] for key in tensors if (block := _BLOCK.search(key)))
                if file in denoiser:
                    layers._note_sizes(file.parent.name, tensors)
        except (OSError, ValueError):
            return cls()  # the engine reports a broken model better than we could
        return layers

    def _note_sizes(self, component: str, tensors: dict[str, Tensor]) -> None:
        for key, (dtype, shape) in tensors.items():
            # Packed 4-bit weights are integers or one long column, and do not show their layer's size.
            if dtype in ("F32", "F16", "BF16", "F8_E4M3") and len(shape) == 2 and shape[1] > 1:
                name = key.removesuffix(".weight")
                self.sizes[name] = self.sizes[f"{component}.{name}"] = (shape[0], shape[1])

    def check_fit(self, adapted: dict[str, Size]) -> None:
        blocks = {block[1] for name in adapted if (block := _BLOCK.search(name))}
        if self.blocks and (foreign := sorted(blocks - self.blocks)):
            raise ValueError(f"it was made for another model: this one has no block {', '.join(foreign[:3])}")
        for name, size in adapted.items():  # the engine would pad a narrower adapter with zeros
            own = self.sizes.get(name.removeprefix(PEFT_PREFIX), size)
            # Some layers are stored transposed, and an adapter may add tokens.
            if size not in (own, own[::-1]) and not name.endswith(("embed_tokens", "lm_head")):
                raise ValueError(
                    f"it was made for another model: {name} is {size[0]}x{size[1]} there and {own[0]}x{own[1]} here"
                )
