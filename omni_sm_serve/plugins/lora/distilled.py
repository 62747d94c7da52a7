"""Adds the adapter of `--lora-backend distill` into the weights for good, as soon as they are loaded.

They are then not yet offloaded or sharded, and no copy of them is needed. Requests' adapters go on top.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from vllm_omni.platforms import current_omni_platform

from omni_sm_serve.adapters.experts import Expert
from omni_sm_serve.adapters.files import weights_files
from omni_sm_serve.logs import log
from omni_sm_serve.plugin_api import SWITCH, distilled_refusal
from omni_sm_serve.plugins.lora import dora
from omni_sm_serve.plugins.lora.arithmetic import Adder, factor_dtype
from omni_sm_serve.plugins.lora.checkpoint_map import CheckpointMap
from omni_sm_serve.plugins.lora.memory import HOST
from omni_sm_serve.plugins.lora.obstacles import ObstacleError, map_checkpoint
from omni_sm_serve.plugins.lora.reader import Reader
from omni_sm_serve.plugins.lora.weight_slices import Placed, SliceFinder

_EXPERTS: dict[Expert, str] = {"high": "transformer", "low": "transformer_2"}
_fused: WeakSet[Any] = WeakSet()
_added: WeakKeyDictionary[Any, Placed] = WeakKeyDictionary()
# Why the plugin has left a pipeline's distilled adapter to the engine.
_obstacles: WeakKeyDictionary[Any, str] = WeakKeyDictionary()


def is_fused(pipeline: Any) -> bool:
    return pipeline in _fused


def take_terms(pipeline: Any) -> Placed:
    """Returns the terms that were added into the pipeline's weights, and leaves it to the caller to keep them."""
    return _added.pop(pipeline, {})


def fuse_after_loading(load_weights: Callable[..., Any], loader: Any, pipeline: Any, **options: Any) -> Any:
    loaded, config = load_weights(loader, pipeline, **options), loader.od_config
    if not _is_configured(config) or (getattr(pipeline, "lora_is_fused", False) and not is_fused(pipeline)):
        return loaded
    try:
        model = map_checkpoint(pipeline, config)
        if obstacle := model.in_place_obstacle():
            raise ObstacleError(obstacle)
    except ObstacleError as obstacle:
        _obstacles[pipeline] = str(obstacle)
        return loaded
    _added[pipeline] = _fuse(model, config)
    _fused.add(pipeline)
    pipeline.lora_is_fused = True  # so that the engine does not add it again
    return loaded


def refuse_if_ignored(init_lora_manager: Callable[..., None], worker: Any) -> None:
    check_applied(worker, f"{SWITCH} is not true, or the plugin did not see the weights load")
    init_lora_manager(worker)


def check_applied(worker: Any, reason: str) -> None:
    """Raises if the distilled adapter is left to an engine that would ignore it, or its scale."""
    pipeline, config = worker.model_runner.pipeline, worker.od_config
    if pipeline is None or not _is_configured(config) or is_fused(pipeline):
        return
    if getattr(pipeline, "diffusion_lora_fixed_adapter", False):  # the engine's manager takes it, with its scale
        return
    reason = _obstacles.get(pipeline, reason)
    if not hasattr(pipeline, "load_lora_weights") and not getattr(pipeline, "lora_is_fused", False):
        raise ValueError(distilled_refusal(reason, f"the engine would ignore it on {type(pipeline).__name__}"))
    if any(scale != 1 for scale in _listed(config.lora_scale)):
        raise ValueError(distilled_refusal(reason, "the engine would ignore SM_VLLM_LORA_SCALE"))


def _is_configured(config: Any) -> bool:
    return getattr(config, "lora_backend", None) == "distill" and bool(config.lora_path)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


@torch.no_grad()  # type: ignore[untyped-decorator]
def _fuse(model: CheckpointMap, config: Any) -> Placed:
    paths, device = _listed(config.lora_path), current_omni_platform.get_torch_device()
    try:
        terms = _terms(model, config, paths)
        terms = dora.with_gains(terms, {place: place.weights for place in terms}, {}, device)
    except (OSError, ValueError) as fault:
        raise ValueError(f"The distilled adapter in {' and '.join(paths)} cannot be used: {fault}.") from None
    adder = Adder(device, config.dtype)
    for place, own in terms.items():
        weights = place.weights.to(device)  # one that is to be offloaded lies on the host
        adder.add(weights, weights, own, place.seed ^ 1 << 29)  # with other noise than a request's adapter gets
        place.weights.copy_(weights)
    log.info("The distilled adapter in %s is in the weights, at scale %s.", " and ".join(paths), config.lora_scale)
    return terms


def _terms(model: CheckpointMap, config: Any, paths: list[str]) -> Placed:
    reader, slices, scales = Reader(model, config), SliceFinder(model), _listed(config.lora_scale)
    scale_of = dict(zip(paths, scales * len(paths) if len(scales) == 1 else scales, strict=True))
    terms: Placed = {}
    for path, expert in _with_experts(model, paths):
        for place, term in slices.place(reader.read(path, 0, HOST, factor_dtype(config.dtype), expert)):
            terms.setdefault(place, []).append(term.scaled(scale_of[path]))
    changed = {place.name.partition(".")[0] for place in terms}
    for expert, denoiser in _EXPERTS.items():
        if model.names.has_experts and denoiser in model.names.denoisers and denoiser not in changed:
            raise ValueError(f"it has nothing for the expert for {expert} noise; give a file for each expert")
    return terms


def _with_experts(model: CheckpointMap, paths: list[str]) -> Iterator[tuple[str, Expert | None]]:
    """Yields the paths to read. Of two, the first is for high noise, unless their names say the opposite."""
    if len(paths) == 1:
        yield paths[0], None
        return
    if len(paths) > 2 or not model.names.has_experts:
        raise ValueError("the model takes one path for each of its denoisers")
    if [_named_expert(path) for path in paths] == ["low", "high"]:
        paths = paths[::-1]
    for path, (expert, denoiser) in zip(paths, _EXPERTS.items(), strict=True):
        if denoiser in model.names.denoisers:  # with --boundary-ratio 0 or 1, the engine loads only one
            yield path, expert


def _named_expert(path: str) -> Expert | None:
    return weights_files(Path(path))[0].expert if Path(path).exists() else None
