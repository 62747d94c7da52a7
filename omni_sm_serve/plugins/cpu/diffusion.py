"""Lets the engine's diffusion code run without CUDA."""

from collections.abc import Callable
from typing import Any

from vllm_omni.diffusion.data import AsyncDiffusionOutput, AsyncOutputKind
from vllm_omni.diffusion.ipc import pack_diffusion_output_shm
from vllm_omni.model_executor.models.omnivoice import omnivoice_generator


def switch_triton_off() -> None:
    omnivoice_generator._TRITON_AVAILABLE = False  # Triton imports, but finds no driver


def attend_as_on_cuda(_: Callable[..., Any], attention: Any, *arguments: Any, **options: Any) -> Any:
    """Takes the CUDA path. This is a patch and not a backend, because the float32 fallback would bypass a subclass."""
    return attention.forward_cuda(*arguments, **options)


def return_results_without_a_stream(_: Callable[..., Any], worker: Any) -> None:
    while item := worker._async_output_queue.get():
        output, output_id, _ = item
        pack_diffusion_output_shm(output)
        worker._enqueue_result(
            AsyncDiffusionOutput(kind=AsyncOutputKind.OUTPUT_READY, async_output_id=output_id, output=output)
        )
        with worker._async_output_done:
            worker._async_output_pending -= 1
            worker._async_output_done.notify_all()
