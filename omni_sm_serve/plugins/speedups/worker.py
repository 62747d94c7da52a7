"""Gives a diffusion worker the speed-ups that its model's family selects, as far as its settings allow them."""

from collections.abc import Callable
from typing import Any

from omni_sm_serve import models
from omni_sm_serve.logs import log
from omni_sm_serve.models.family import Speedup
from omni_sm_serve.plugins.models import hook
from omni_sm_serve.plugins.speedups import audio_decoder, graphs, memory, pixels, text, video_decoder

# Each gets the worker, and returns why it cannot be used, if so. A later one wraps the earlier ones.
PARTS: dict[Speedup, Callable[[Any], str | None]] = {
    "denoiser graphs": graphs.for_denoisers,
    "text encoder graphs": graphs.for_text_encoders,
    "unpadded text": text.drop_padding,
    "remembered negative prompts": text.remember_negative_prompts,
    "short audio decoding": audio_decoder.attach,
    "fused video decoder": video_decoder.attach,
    "kept memory": memory.keep_cache,
    "image bytes": pixels.for_images,
    "video bytes": pixels.for_videos,
}
_EAGER_COST = (
    "--enforce-eager is set, so nothing is compiled and no CUDA graph is used. On a GPU, small renders then take about "
    "two to four times as long. Unset SM_VLLM_ENFORCE_EAGER unless this model fails without it."
)


def add_speedups(initialise: Callable[..., None], worker: Any, *arguments: Any, **options: Any) -> None:
    initialise(worker, *arguments, **options)
    config, pipeline = worker.od_config, worker.model_runner.pipeline
    if config.enforce_eager and worker.device.type == "cuda":
        log.warning(_EAGER_COST)
    if obstacle := _obstacle_to_all(config):
        log.info("No speed-ups are used, because %s.", obstacle)
        return
    family, traits = models.of_pipeline(type(pipeline).__name__)
    obstacles = {name: attach(worker) for name, attach in PARTS.items() if name in traits.speedups}
    for obstacle in dict.fromkeys(obstacles.values()):
        names = ", ".join(name for name, own in obstacles.items() if own == obstacle)
        log.info("%s: %s.", f"Speed-ups that are not used, because {obstacle}" if obstacle else "Speed-ups", names)
    if obstacles.get("denoiser graphs", "unselected") is None and (speed_up := hook(family.name, "speed_up")):
        speed_up(pipeline, worker.lora_manager)


def _obstacle_to_all(config: Any) -> str | None:
    if config.custom_pipeline_args or config.diffusion_load_format == "diffusers":
        return "the pipeline is not one of the engine's own"
    if config.parallel_config.world_size > 1:
        return "the model runs on several GPUs"
    if config.step_execution:
        return "--step-execution is set"
    return None
