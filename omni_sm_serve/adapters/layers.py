"""Reads a local model's layers from its safetensors headers, and checks that an adapter was made for them."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Self

from omni_sm_serve.adapters.deltas import Delta
from omni_sm_serve.adapters.experts import Expert
from omni_sm_serve.adapters.files import CONFIG, Header, Tensor, read_header
from omni_sm_serve.adapters.names import Names, no_place
from omni_sm_serve.adapters.strength import PEFT_PREFIX

_BLOCK = re.compile(r"(?:^|\.)(\w+\.\d+)\.")
_DENOISERS = ("transformer", "unet", "dit")
# An unknown layer with one of these prefixes is an error. Any other may have the engine's own name for it, which the
# checkpoint does not show.
_OTHER_TOOLS = ("lora_unet_", "lora_transformer_", "lycoris_", "diffusion_model.")

# A layer's outputs and inputs.
Size = tuple[int, int]


@dataclass
class ModelLayers:
    """Lists a model's layers. Unless the denoiser is in local safetensors, it is empty and every adapter fits."""

    # Names such as `transformer_blocks.3`. The engine renames some layers, but no blocks.
    blocks: set[str] = field(default_factory=set)
    sizes: dict[str, Size] = field(default_factory=dict)
    # The shape of every parameter, by its name with the component in front.
    shapes: dict[str, list[int]] = field(default_factory=dict)
    # The expert of a file that names none, where its place in a list of two says so.
    unnamed_expert: Expert | None = None

    @classmethod
    def read(cls, model: str | None) -> Self:
        if not model or not os.path.isdir(model):
            return cls()
        root = Path(model)
        patterns = ("*.safetensors", "*/*.safetensors", CONFIG, f"*/{CONFIG}")
        return cls.of_files(root, [file for pattern in patterns for file in root.glob(pattern)], read_header)

    @classmethod
    def of_files(cls, root: Path, files: list[Path], header_of: Callable[[Path], Header]) -> Self:
        """Reads the layers of a model with these files, which need not be on the disk."""
        layers = cls()
        of_adapters = {root / "adapters", *(file.parent for file in files if file.name == CONFIG)}
        files = [file for file in files if file.suffix == ".safetensors" and file.parent not in of_adapters]
        files = [file for file in files if root in (file.parent, file.parent.parent)]
        denoiser = [file for file in files if file.parent == root or file.parent.name.startswith(_DENOISERS)]
        try:
            for file in files if denoiser else ():
                layers._note(file.parent.name, header_of(file).tensors, is_denoiser=file in denoiser)
        except (OSError, ValueError):
            return cls()  # the engine reports a broken model better than we could
        return layers

    def _note(self, component: str, tensors: dict[str, Tensor], *, is_denoiser: bool) -> None:
        for key, (dtype, shape, _) in tensors.items():
            self.blocks.update(_BLOCK.findall(key)[:1])
            # Packed 4-bit weights are integers or one long column, and do not show their layer's size.
            if dtype not in ("F32", "F16", "BF16", "F8_E4M3") or shape[1:] == [1]:
                continue
            self.shapes[f"{component}.{key}"] = shape
            if is_denoiser and len(shape) == 2:
                name = key.removesuffix(".weight")
                self.sizes[name] = self.sizes[f"{component}.{name}"] = (shape[0], shape[1])

    @cached_property
    def _names(self) -> Names:
        return Names(self.shapes)

    @property
    def has_experts(self) -> bool:
        return self._names.has_experts

    def check_deltas(self, deltas: list[Delta], expert: Expert | None, is_zero: Callable[[str], bool]) -> None:
        """Raises for a delta that certainly does not fit the model. The plugin makes the final check."""
        if not self._names.denoisers:
            return
        denoiser = self._names.denoiser_for(expert or self.unnamed_expert, deltas)
        unplaced = [delta for delta in deltas if not self._names.portions(delta, denoiser)]
        for delta in unplaced:
            if len(unplaced) < len(deltas) and self._names.is_harmless(delta, denoiser, is_zero):
                continue
            if delta.layer.startswith(_OTHER_TOOLS):
                raise no_place(delta)
            self._check_block(delta.key)

    def _check_block(self, name: str) -> None:
        block = _BLOCK.search(name)
        if self.blocks and block and block[1] not in self.blocks:
            raise ValueError(f"it was made for another model: this one has no block {block[1]} for {name}")

    def check_fit(self, adapted: dict[str, Size]) -> None:
        """Raises if a layer does not fit, for the engine's own loader, which takes only the model's own names."""
        for name, size in adapted.items():  # it would pad a narrower adapter with zeros
            self._check_block(name)
            own = self.sizes.get(name.removeprefix(PEFT_PREFIX), size)
            # Some layers are stored transposed, and an adapter may add tokens.
            if size not in (own, own[::-1]) and not name.endswith(("embed_tokens", "lm_head")):
                raise ValueError(
                    f"it was made for another model: {name} is {size[0]}x{size[1]} there and {own[0]}x{own[1]} here"
                )
