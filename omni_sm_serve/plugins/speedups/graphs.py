"""Puts a replayer in front of a pipeline's denoisers or text encoders, if a CUDA graph is safe under its settings."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from vllm_omni.diffusion.attention.layer import Attention

from omni_sm_serve.plugin_api import weights_obstacle
from omni_sm_serve.plugins.diffusion import components
from omni_sm_serve.plugins.speedups import renders
from omni_sm_serve.plugins.speedups.cuda import CudaRecorder, Mode, ScalarsOnDevice
from omni_sm_serve.plugins.speedups.replayer import Recorder, Replayer

# Other attention backends may decide by the number of the step, which a graph would freeze.
_DENSE_ATTENTION = ("SDPA", "FLASH_ATTN", "CUDNN_ATTN")
_CONFLICTING_OPTIONS = (
    "enforce_eager",
    "cache_backend",
    "diffusion_kv_cache_dtype",
    "enable_sleep_mode",
    "enable_diffusion_pipeline_profiler",
)
# The parts of the GPU memory left by the loaded model that graphs may use. The rest is for the requests.
_DENOISERS_SHARE, _TEXT_ENCODERS_SHARE = 0.1, 0.02


def for_denoisers(worker: Any) -> str | None:
    return _attach_on_gpu(worker, components.denoisers(worker.model_runner.pipeline), _DENOISERS_SHARE)


def for_text_encoders(worker: Any) -> str | None:
    encoders = components.text_encoders(worker.model_runner.pipeline)
    return _attach_on_gpu(worker, encoders, _TEXT_ENCODERS_SHARE, ScalarsOnDevice)


def _attach_on_gpu(
    worker: Any, modules: dict[str, Any], share: float, mode: Mode = contextlib.nullcontext
) -> str | None:
    if reason := obstacle(worker, modules):
        return reason
    if worker.device.type != "cuda" or torch.version.hip:
        return "the model is not on an NVIDIA GPU"
    for name, module in modules.items():
        attach(worker, name, module, CudaRecorder(worker.device, share / len(modules), mode))
    return None


def obstacle(worker: Any, modules: dict[str, Any]) -> str | None:
    """Returns why a CUDA graph is not safe for these modules of the worker's, or None if it is."""
    config = worker.od_config
    if not modules:
        return "the pipeline has no such module under a usual name"
    for option in _CONFLICTING_OPTIONS:
        if getattr(config, option, None) not in (None, False, "none", "auto"):
            return f"--{option.replace('_', '-')} is set"
    if config.diffusion_compile_granularity != "regional":  # torch.compile would trace the replayer itself
        return "--diffusion-compile-granularity is not regional"
    for layer in (layer for module in modules.values() for layer in module.modules()):
        if isinstance(layer, Attention) and layer.attn_backend.get_name() not in _DENSE_ATTENTION:
            return f"the attention backend is {layer.attn_backend.get_name()}"
    return weights_obstacle(lambda name: getattr(config, name, None) or getattr(config.parallel_config, name, None))


def attach(worker: Any, name: str, module: Any, recorder: Recorder) -> None:
    replayer = module.forward = Replayer(name, module, recorder)

    @contextlib.contextmanager
    def render(_: object) -> Iterator[None]:
        if renders.has_lora_layers(worker):
            replayer.stop("adapters run in the engine's LoRA layers")
        replayer.begin_render()
        try:
            yield
        except torch.OutOfMemoryError:
            replayer.give_back_memory()  # so that the caller's next try has it
            raise

    renders.around(worker.model_runner.pipeline, render)
