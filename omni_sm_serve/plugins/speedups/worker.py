"""Hooks the speed-ups into a diffusion worker, if a CUDA graph is safe for its model and settings."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from vllm_omni.diffusion.attention.layer import Attention

from omni_sm_serve import models
from omni_sm_serve.logs import log
from omni_sm_serve.plugin_api import WAY_METHOD
from omni_sm_serve.plugins.models import hook
from omni_sm_serve.plugins.speedups import pixels
from omni_sm_serve.plugins.speedups.cuda import CudaRecorder
from omni_sm_serve.plugins.speedups.replayer import Recorder, Replayer

# Other attention backends may decide by the number of the step, which a graph would freeze.
_DENSE_ATTENTION = ("SDPA", "FLASH_ATTN", "CUDNN_ATTN")
_CONFLICTING_OPTIONS = (
    "enforce_eager",
    "cache_backend",
    "diffusion_kv_cache_dtype",
    "step_execution",
    "enable_sleep_mode",
    "enable_diffusion_pipeline_profiler",
    "custom_pipeline_args",
)


def add_graphs(initialise: Callable[..., None], worker: Any, *arguments: Any, **options: Any) -> None:
    initialise(worker, *arguments, **options)
    if reason := obstacle(worker):
        _log_not_used(reason)
        return
    pipeline = worker.model_runner.pipeline
    engine_is_here = worker.od_config.distributed_executor_backend in (None, "uni")
    if engine_is_here and worker.od_config.output_type == "pil":
        pixels.attach(pipeline)
    if worker.device.type != "cuda" or torch.version.hip:
        _log_not_used("the model is not on an NVIDIA GPU")
    else:
        attach(pipeline, CudaRecorder(worker.device))
        family, _ = models.of_pipeline(type(pipeline).__name__)
        if speed_up := hook(family.name, "speed_up"):
            speed_up(pipeline, worker.lora_manager)


def _log_not_used(reason: str) -> None:
    log.info("CUDA graphs are not used, because %s.", reason)


def obstacle(worker: Any) -> str | None:
    """Returns why a CUDA graph is not safe for this worker, or None if it is."""
    pipeline, config = worker.model_runner.pipeline, worker.od_config
    for option in _CONFLICTING_OPTIONS:
        if getattr(config, option, None) not in (None, False, "none", "auto"):
            return f"--{option.replace('_', '-')} is set"
    if config.diffusion_compile_granularity != "regional":  # torch.compile would trace the replayer itself
        return "--diffusion-compile-granularity is not regional"
    if not models.of_pipeline(type(pipeline).__name__)[1].cuda_graphs:
        return f"they have not been verified for {type(pipeline).__name__}"
    if config.parallel_config.world_size > 1:
        return "the model runs on several GPUs"
    if not hasattr(worker, WAY_METHOD) or getattr(worker, WAY_METHOD)()["way"] != "fused":
        return "adapters are not fused into the weights"
    for module in pipeline.transformer.modules():
        if isinstance(module, Attention) and module.attn_backend.get_name() not in _DENSE_ATTENTION:
            return f"the attention backend is {module.attn_backend.get_name()}"
    return None


def attach(pipeline: Any, recorder: Recorder) -> None:
    replayer = Replayer(pipeline.transformer.forward, recorder)
    render = pipeline.forward

    @functools.wraps(render)
    def counting_renders(*arguments: Any, **options: Any) -> Any:
        replayer.begin_render()
        try:
            return render(*arguments, **options)
        except torch.OutOfMemoryError:
            replayer.give_back_memory()  # so that the caller's next try has it
            raise

    pipeline.transformer.forward = replayer
    pipeline.forward = counting_renders
