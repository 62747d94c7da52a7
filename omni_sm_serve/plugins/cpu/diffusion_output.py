"""Lets a diffusion worker return results without a CUDA stream.

A worker in its own process, as under tensor parallelism, would otherwise copy them on a second CUDA stream.
"""

from typing import Any

from vllm_omni.diffusion.data import AsyncDiffusionOutput, AsyncOutputKind
from vllm_omni.diffusion.ipc import pack_diffusion_output_shm
from vllm_omni.diffusion.worker.diffusion_worker import WorkerProc


def patch() -> None:
    WorkerProc._async_output_loop = _without_a_stream


def _without_a_stream(worker: Any) -> None:
    while item := worker._async_output_queue.get():
        output, output_id, _ = item
        pack_diffusion_output_shm(output)
        worker._enqueue_result(
            AsyncDiffusionOutput(kind=AsyncOutputKind.OUTPUT_READY, async_output_id=output_id, output=output)
        )
        with worker._async_output_done:
            worker._async_output_pending -= 1
            worker._async_output_done.notify_all()
