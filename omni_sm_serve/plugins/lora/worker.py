"""Chooses how each diffusion worker applies adapters to its model, and gives it the manager for that."""

import functools
import inspect
import re
from collections.abc import Callable, Iterator
from typing import Any

from vllm.lora.request import LoRARequest
from vllm_omni.diffusion.worker.diffusion_worker import DiffusionWorker
from vllm_omni.lora.utils import stable_lora_int_id

from omni_sm_serve.plugin_api import PLACE_METHOD, WAY_METHOD, LoraWay, weights_obstacle
from omni_sm_serve.plugins.lora import distilled, language_model
from omni_sm_serve.plugins.lora.fused import FusedManager
from omni_sm_serve.plugins.lora.layered import LayeredManager
from omni_sm_serve.plugins.lora.obstacles import ObstacleError, checkpoint_shapes, map_checkpoint
from omni_sm_serve.plugins.lora.reader import Reader
from omni_sm_serve.plugins.lora.recompile_limit import raise_recompile_limit


def check_manager() -> None:
    """Raises if the engine's worker calls a method of its adapter manager that ours lacks."""
    called = re.findall(r"lora_manager\.(\w+)\(", inspect.getsource(DiffusionWorker))
    if missing := sorted({name for name in called if not hasattr(FusedManager, name)}):
        raise AttributeError(f"its worker calls lora_manager.{missing[0]}, which the plugin does not have")


def note_shapes(
    get_all_weights: Callable[..., Any], loader: Any, model: Any, *arguments: Any, **options: Any
) -> Iterator[tuple[str, Any]]:
    shapes = checkpoint_shapes.setdefault(model, {})
    for name, tensor in get_all_weights(loader, model, *arguments, **options):
        shapes[name] = tuple(tensor.shape)
        yield name, tensor


def choose_manager(init_lora_manager: Callable[..., None], worker: Any) -> None:
    if worker.lora_manager and worker.lora_manager.pipeline is worker.model_runner.pipeline:
        return  # the engine may ask again for a pipeline that has its manager
    distilled.check_applied(worker, "it did not see the weights load")
    way, reason = _take_over(worker)
    setattr(worker, WAY_METHOD, lambda: {"way": way, "reason": reason})
    setattr(worker, PLACE_METHOD, functools.partial(_place, worker))
    if way != "fused":
        raise_recompile_limit()
    if way == "engine":
        init_lora_manager(worker)
    elif not distilled.is_fused(worker.model_runner.pipeline):
        _preload(worker)


def _take_over(worker: Any) -> tuple[LoraWay, str]:
    """Gives the worker one of our adapter managers, if one can serve it. Returns the method chosen, and why."""
    pipeline, config = worker.model_runner.pipeline, worker.od_config
    if pipeline is None:
        return "engine", "the worker has no pipeline"
    added = distilled.take_terms(pipeline)
    has_engine_fused = config.lora_backend != "peft" or getattr(pipeline, "lora_is_fused", False)
    if has_engine_fused and not distilled.is_fused(pipeline):
        return "engine", "the engine fuses a LoRA for good"
    try:
        model = map_checkpoint(pipeline, config)
    except ObstacleError as error:
        return "engine", str(error)
    reader = Reader(model, config)
    obstacle = weights_obstacle(lambda name: getattr(config, name, None) or getattr(config.parallel_config, name, None))
    if obstacle := obstacle or model.in_place_obstacle():
        if language_model.is_denoiser(pipeline):  # LayeredManager does not know its layers, which hold two weights
            return "engine", obstacle
        worker.lora_manager = LayeredManager(model, reader, worker.device, config)
        return "layers", obstacle
    worker.lora_manager = FusedManager(
        model, reader, worker.device, config.dtype, worker.model_runner.prompt_embed_cache, added
    )
    return "fused", ""


def _preload(worker: Any) -> None:
    """Activates the adapter of --lora-path, as the engine would."""
    path = worker.od_config.lora_path
    if isinstance(path, list) and len(path) == 1:
        (path,) = path
    if path:
        request = LoRARequest("static", stable_lora_int_id(path), path)
        worker.lora_manager.set_active_adapter(request, worker.od_config.lora_scale)


def _place(worker: Any, path: str, adapter_id: int) -> dict[str, str | None]:
    """Loads an adapter without activating it, and returns the fault that prevents that, if any."""
    manager = worker.lora_manager
    if manager.reader.pin(path, adapter_id):
        manager.remove_adapter(adapter_id)
    try:
        manager.add_adapter(LoRARequest("checked", adapter_id, path))
    except (OSError, ValueError) as fault:
        return {"fault": str(fault)}
    return {"fault": None}
