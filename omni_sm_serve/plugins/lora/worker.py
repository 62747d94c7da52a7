"""Chooses how each diffusion worker applies adapters to its model, and gives it the manager for that."""

import functools
import inspect
import re
from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

from vllm.lora.request import LoRARequest
from vllm_omni.diffusion.worker.diffusion_worker import DiffusionWorker
from vllm_omni.lora.utils import stable_lora_int_id

from omni_sm_serve.adapters.names import DENOISERS
from omni_sm_serve.plugin_api import PLACE_METHOD, WAY_METHOD, LoraWay, weights_obstacle
from omni_sm_serve.plugins.lora.checkpoint_map import CheckpointMap
from omni_sm_serve.plugins.lora.fused import FusedManager
from omni_sm_serve.plugins.lora.layered import LayeredManager
from omni_sm_serve.plugins.lora.reader import Reader
from omni_sm_serve.plugins.lora.recompile_limit import raise_recompile_limit

# A pipeline with one of these works with the engine's manager in ways that ours do not know.
_OWN_ADAPTER_CODE = (
    "_load_diffusion_lora_adapter",
    "_bind_diffusion_lora_manager",
    "_create_diffusion_merged_lora",
    "diffusion_lora_fixed_adapter",
)
# Maps each pipeline to its checkpoint's names and shapes, of which the engine keeps no record.
_checkpoint_shapes: WeakKeyDictionary[Any, dict[str, tuple[int, ...]]] = WeakKeyDictionary()


def check_manager() -> None:
    """Raises if the engine's worker calls a method of its adapter manager that ours lacks."""
    called = re.findall(r"lora_manager\.(\w+)\(", inspect.getsource(DiffusionWorker))
    if missing := sorted({name for name in called if not hasattr(FusedManager, name)}):
        raise AttributeError(f"its worker calls lora_manager.{missing[0]}, which the plugin does not have")


def note_shapes(
    get_all_weights: Callable[..., Any], loader: Any, model: Any, *arguments: Any, **options: Any
) -> Iterator[tuple[str, Any]]:
    shapes = _checkpoint_shapes.setdefault(model, {})
    for name, tensor in get_all_weights(loader, model, *arguments, **options):
        shapes[name] = tuple(tensor.shape)
        yield name, tensor


def choose_manager(init_lora_manager: Callable[..., None], worker: Any) -> None:
    if worker.lora_manager and worker.lora_manager.pipeline is worker.model_runner.pipeline:
        return  # the engine may ask again for a pipeline that has its manager
    way, reason = _take_over(worker)
    setattr(worker, WAY_METHOD, lambda: {"way": way, "reason": reason})
    setattr(worker, PLACE_METHOD, functools.partial(_place, worker))
    if way != "fused":
        raise_recompile_limit()
    if way == "engine":
        init_lora_manager(worker)
    else:
        _preload(worker)


def _take_over(worker: Any) -> tuple[LoraWay, str]:
    """Gives the worker one of our adapter managers, if one can serve it. Returns the method chosen, and why."""
    pipeline, config = worker.model_runner.pipeline, worker.od_config
    if obstacle := _why_engine_must_apply(pipeline, config):
        return "engine", obstacle
    try:
        model = CheckpointMap(pipeline, _checkpoint_shapes.pop(pipeline, {}))
    except Exception as error:  # each model's load_weights may do as it likes
        return "engine", f"the plugin cannot follow how {type(pipeline).__name__} loads its weights ({error!r:.200})"
    reader = Reader(model.names)
    obstacle = weights_obstacle(lambda name: getattr(config, name, None) or getattr(config.parallel_config, name, None))
    if obstacle := obstacle or model.in_place_obstacle():
        worker.lora_manager = LayeredManager(model, reader, worker.device, config)
        return "layers", obstacle
    worker.lora_manager = FusedManager(
        model, reader, worker.device, config.dtype, worker.model_runner.prompt_embed_cache
    )
    return "fused", ""


def _why_engine_must_apply(pipeline: Any, config: Any) -> str | None:
    """Returns why only the engine's own loader can apply this pipeline's adapters, or None."""
    if pipeline is None or config.lora_backend != "peft" or getattr(pipeline, "lora_is_fused", False):
        return "the engine has fused a LoRA permanently, or takes no adapters"
    adapted = {*(getattr(pipeline, "_dit_modules", None) or ()), *(getattr(pipeline, "_lora_components", None) or ())}
    if any(getattr(pipeline, name, None) for name in _OWN_ADAPTER_CODE) or not adapted.issubset(DENOISERS):
        return f"{type(pipeline).__name__} loads adapters in its own way"
    if config.parallel_config.pipeline_parallel_size > 1:
        return "with pipeline parallelism no worker has all layers"
    return None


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
