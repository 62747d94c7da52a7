"""Says why the plugin cannot apply a pipeline's adapters, and maps the checkpoint of any other."""

from typing import Any
from weakref import WeakKeyDictionary

from omni_sm_serve.adapters.names import DENOISERS
from omni_sm_serve.plugins.lora import language_model
from omni_sm_serve.plugins.lora.checkpoint_map import CheckpointMap

# A pipeline with one of these works with the engine's manager in ways that ours do not know.
_OWN_ADAPTER_CODE = (
    "_load_diffusion_lora_adapter",
    "_bind_diffusion_lora_manager",
    "_create_diffusion_merged_lora",
    "diffusion_lora_fixed_adapter",
)
# Maps each pipeline to its checkpoint's names and shapes, of which the engine keeps no record.
checkpoint_shapes: WeakKeyDictionary[Any, dict[str, tuple[int, ...]]] = WeakKeyDictionary()


class ObstacleError(Exception):
    """Says why only the engine can apply adapters, as a clause that can follow "because"."""


def map_checkpoint(pipeline: Any, config: Any) -> CheckpointMap:
    """Raises ObstacleError unless the plugin can find the parameter for each of an adapter's tensors."""
    adapted = {*(getattr(pipeline, "_dit_modules", None) or ()), *(getattr(pipeline, "_lora_components", None) or ())}
    has_known_denoiser = adapted.issubset(DENOISERS) or language_model.is_denoiser(pipeline)
    if any(getattr(pipeline, name, None) for name in _OWN_ADAPTER_CODE) or not has_known_denoiser:
        raise ObstacleError(f"{type(pipeline).__name__} loads adapters in its own way")
    if config.parallel_config.pipeline_parallel_size > 1:
        raise ObstacleError("with pipeline parallelism no worker has all layers")
    try:
        return CheckpointMap(pipeline, checkpoint_shapes.get(pipeline, {}))
    except Exception as error:  # each model's load_weights may do as it likes
        raise ObstacleError(
            f"the plugin cannot follow how {type(pipeline).__name__} loads its weights ({error!r:.200})"
        ) from None
