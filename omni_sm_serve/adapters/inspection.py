"""Defines `Adapter`, and validates an adapter's files as far as that is possible without torch."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from omni_sm_serve.adapters.deltas import Delta, read_deltas
from omni_sm_serve.adapters.fallback_checks import check_for_engine
from omni_sm_serve.adapters.files import WeightsFile, cache_id, is_zero, read_header, resolved, weights_files
from omni_sm_serve.adapters.layers import ModelLayers
from omni_sm_serve.adapters.strength import Strengths
from omni_sm_serve.errors import BadRequestError, ConflictError, quoted
from omni_sm_serve.plugin_api import LoraWay

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@dataclass(frozen=True)
class Adapter:
    """Describes an adapter, or a stack of them, with what its files showed when they were inspected."""

    name: str
    path: str
    # The engine's cache key. It changes with the files, so that new weights are loaded.
    id: int
    rank: int = 0
    # The engine's layers are compiled again for each new set of these.
    targets: frozenset[str] = frozenset()
    # Why the plugin, and why the engine's own loader, cannot take it.
    plugin_fault: str | None = None
    engine_fault: str | None = None
    # The adapters of a stack. A single adapter has none.
    members: tuple["Adapter", ...] = ()
    # For one from OMNI_SM_ADAPTERS: where `path` was copied from, and which version of the files there it holds.
    origin: str | None = None
    version: str | None = None

    @property
    def on_hub(self) -> bool:
        return not self.members and not os.path.isabs(self.path)

    @property
    def source(self) -> str:
        return f"{self.path} (no such directory, so taken for a hub id)" if self.on_hub else self.origin or self.path

    @property
    def parts(self) -> tuple["Adapter", ...]:
        return self.members or (self,)

    def check_unchanged(self) -> None:
        if any(part.id != cache_id(part.path) for part in self.parts):
            raise ConflictError(
                f"The files of the adapter {quoted(self.name)} changed while the request waited. Send it again.",
                param="lora",
            )

    def check(self, way: LoraWay, reason: str) -> None:
        """Raises if the adapter cannot be applied in this way. `reason` says why that way is in use."""
        if way != "engine" and self.plugin_fault:
            raise self.refusal(self.plugin_fault)
        if way == "engine" and self.engine_fault:
            hint = reason and f". The plugin, which reads more formats, is not in use because {reason}"
            raise self.refusal(self.engine_fault + hint)

    def refusal(self, fault: str) -> BadRequestError:
        return BadRequestError(
            f"The adapter {quoted(self.name)} in {self.source} cannot be used: {fault}.", param="lora"
        )


def inspect_adapter(name: str, path: str, model: ModelLayers, origin: str | None = None) -> Adapter:
    """Validates the files for the plugin and for the engine's own loader, and raises if neither could load them.

    A hub id has no files to check, and is left to the engine.
    """
    if _HUB_ID.fullmatch(path):
        return Adapter(name, path, cache_id(path), targets=frozenset([path]))
    path = resolved(path)
    adapter = Adapter(name, path, cache_id(path), origin=origin)
    for field, check in (("plugin_fault", _check_for_plugin), ("engine_fault", check_for_engine)):
        try:
            rank, targets = check(Path(path), model)
        except (OSError, ValueError) as error:
            adapter = replace(adapter, **{field: str(error)})  # type: ignore[arg-type]
        else:
            adapter = replace(adapter, rank=max(rank, adapter.rank), targets=adapter.targets | targets)
    if adapter.plugin_fault and adapter.engine_fault:
        raise adapter.refusal(adapter.plugin_fault)
    return adapter


def _check_for_plugin(path: Path, model: ModelLayers) -> tuple[int, set[str]]:
    """Returns the highest rank, and the layers."""
    deltas = [delta for file in weights_files(path) for delta in _checked_deltas(file, model)]
    return max((delta.rank for delta in deltas), default=0), {delta.layer for delta in deltas}


def _checked_deltas(file: WeightsFile, model: ModelLayers) -> list[Delta]:
    if file.is_pickle:  # only torch can read it
        Strengths(file.config, {})
        return []
    tensors, metadata = read_header(file.path)
    shapes = {key: tensor.shape for key, tensor in tensors.items()}
    deltas = read_deltas(shapes, Strengths(file.config, metadata, shapes))
    model.check_deltas(deltas, file.expert, lambda key: is_zero(file.path, tensors[key]))
    return deltas
