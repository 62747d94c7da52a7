"""Maps each tensor of the checkpoint to the parameters that hold it in the engine's model.

The engine renames layers and packs several into one. No table here says how: the model's own `load_weights` is traced
on a copy that has no data.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod

from omni_sm_serve.adapters.deltas import Shapes, size_of
from omni_sm_serve.adapters.names import DENOISERS, Names
from omni_sm_serve.plugins.lora import language_model
from omni_sm_serve.plugins.lora.terms import ALL


@dataclass(frozen=True)
class Feed:
    """Records that these rows of a checkpoint's tensor are passed to this parameter's loader."""

    parameter: str
    rows: slice = ALL
    # This names the part of a packed layer: "q", "k", "v" or a number.
    shard: str | int | None = None


class CheckpointMap:
    """Maps checkpoint names to a pipeline's parameters. Raises if a denoiser's loading cannot be traced."""

    def __init__(self, pipeline: Any, checkpoint: Shapes) -> None:
        self.pipeline = pipeline
        self.parameters: dict[str, nn.Parameter] = {}
        self.linears: dict[str, LinearBase] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.feeds: dict[str, list[Feed]] = {}
        followed: set[str] = set()
        is_language_model = language_model.is_denoiser(pipeline)
        for name, component in pipeline.named_children():
            if name in DENOISERS or name.startswith("text_encoder"):
                self._note_own_names(name, component)
                followed |= self._note_feeds(_trace(name, component, checkpoint), checkpoint)
        if is_language_model:
            followed |= self._note_feeds(*_trace_decoder(pipeline, checkpoint))
        self.names = Names(
            self.shapes,
            has_experts=getattr(pipeline, "has_transformer_2", False),
            prefixes=language_model.PREFIXES if is_language_model else (),
        )
        if not self.names.denoisers:
            raise LookupError(f"it has none of {', '.join(DENOISERS)}")
        for name in self.linears:
            if name.partition(".")[0] in DENOISERS and f"{name}.weight" not in followed:
                raise LookupError(f"no tensor of the checkpoint is loaded into {name}")

    def _note_feeds(self, feeds: dict[str, list[Feed]], checkpoint: Shapes) -> set[str]:
        """Adds the checkpoint's names, and returns the parameters that they are loaded into."""
        self.feeds |= feeds
        self.shapes |= {key: tuple(checkpoint[key]) for key in feeds}
        return {feed.parameter for own in feeds.values() for feed in own}

    def _note_own_names(self, prefix: str, component: nn.Module) -> None:
        """Maps each parameter's own name to itself.

        Text encoders mostly keep the checkpoint's names, and an adapter may have been written with the engine's.
        """
        for name, parameter in component.named_parameters(prefix, remove_duplicate=False):
            self.parameters[name] = parameter
            self.shapes[name] = tuple(parameter.shape)
            self.feeds[name] = [Feed(name)]
        for name, layer in component.named_modules(prefix=prefix):
            if isinstance(layer, LinearBase):  # its parameters are only this worker's part
                self.linears[name] = layer
                self.shapes[f"{name}.weight"] = (layer.output_size, layer.input_size)
                if f"{name}.bias" in self.shapes:
                    self.shapes[f"{name}.bias"] = (layer.output_size,)

    def in_place_obstacle(self) -> str | None:
        """Returns why the weights cannot be changed in place, or None if they can."""
        for layer in self.linears.values():
            if type(layer.quant_method) is not UnquantizedLinearMethod:
                return "the weights are quantised"
            if layer.weight.dim() != 2:
                return "the weights are packed for this processor"
        return None


def meta_tensor(shape: tuple[int, ...] | list[int]) -> Tensor:
    """Returns a tensor without data, whose views still know their base and offset."""
    with torch.inference_mode(False):  # which would not link views to their base
        return torch.empty(shape, device="meta")


def whole_of(part: Tensor) -> Tensor:
    return part if part._base is None else part._base


def window(part: Tensor, whole: Tensor) -> tuple[slice, slice] | None:
    """Returns the rows and columns of a contiguous tensor that a view covers, or None if it is not a plain slice."""
    if part.stride() != whole.stride() or (part.dim() > 2 and part.shape[1:] != whole.shape[1:]):
        return None
    rows, columns = size_of(part.shape)
    row, column = divmod(part.storage_offset() - whole.storage_offset(), size_of(whole.shape)[1])
    return slice(row, row + rows), slice(column, column + columns)


def _trace(prefix: str, component: nn.Module, checkpoint: Shapes) -> dict[str, list[Feed]]:
    tensors = {name: meta_tensor(list(shape)) for name, shape in checkpoint.items() if name.startswith(f"{prefix}.")}
    if not tensors or not hasattr(component, "load_weights"):
        return {}
    name_of = {id(tensor): name for name, tensor in tensors.items()}
    feeds: dict[str, list[Feed]] = {}

    def note(parameter: str, _: Tensor, part: Tensor, shard: str | int | None = None) -> None:
        whole = whole_of(part)
        if id(whole) not in name_of or part.shape[1:] != whole.shape[1:]:
            return
        if cut := window(part, whole):
            feeds.setdefault(name_of[id(whole)], []).append(Feed(parameter, cut[0], shard))

    meta_copy = _meta_copy(component)
    for name, parameter in meta_copy.named_parameters(prefix):
        parameter.weight_loader = functools.partial(note, name)
    meta_copy.load_weights(_without(prefix, tensors))
    return feeds


def _trace_decoder(pipeline: Any, checkpoint: Shapes) -> tuple[dict[str, list[Feed]], Shapes]:
    """Traces the language model that loads the denoiser, and returns its feeds and shapes under the denoiser's name."""
    rename, owner = language_model.as_denoiser, language_model.OWNER
    shapes = {name: shape for name, shape in checkpoint.items() if name.startswith(f"{language_model.DECODER}.")}
    feeds = {
        rename(name): [replace(feed, parameter=rename(feed.parameter)) for feed in own]
        for name, own in _trace(owner, pipeline.get_submodule(owner), shapes).items()
    }
    return feeds, {rename(name): shape for name, shape in shapes.items()}


def _without(prefix: str, tensors: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    return ((name.removeprefix(f"{prefix}."), tensor) for name, tensor in tensors.items())


def _meta_copy(module: Any) -> Any:
    """Returns a copy of the module without data, so that `load_weights` cannot change the real model."""
    twin = object.__new__(type(module))
    vars(twin).update(
        vars(module),
        _parameters={name: _meta_parameter(tensor) for name, tensor in module._parameters.items()},
        _buffers={name: _meta_parameter(tensor) for name, tensor in module._buffers.items()},
        _modules={name: None if child is None else _meta_copy(child) for name, child in module._modules.items()},
    )
    return twin


def _meta_parameter(tensor: Tensor | None) -> nn.Parameter | None:
    return None if tensor is None else nn.Parameter(meta_tensor(list(tensor.shape)), requires_grad=False)
