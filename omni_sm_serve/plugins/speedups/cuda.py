"""Captures one call as a CUDA graph, and leaves PyTorch usable if that fails."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from omni_sm_serve.plugins.speedups.replayer import Recording

Mode = Callable[[], contextlib.AbstractContextManager[Any]]


class ScalarsOnDevice(TorchFunctionMode):  # type: ignore[misc]
    """Makes one number a tensor on its device. transformers copies it from the host, which no capture allows."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.tensor and args and isinstance(args[0], int | float):
            return torch.full((), *args, **kwargs or {})
        return function(*args, **kwargs or {})


class CudaRecorder:
    def __init__(self, device: torch.device, share: float, mode: Mode = contextlib.nullcontext) -> None:
        """Takes the `share` of the unused GPU memory that its graphs may have, and a `mode` for captured calls."""
        self._mode = mode
        self._device = device
        self._stream = torch.cuda.Stream(device)
        free, _ = torch.cuda.mem_get_info(device)
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        self.budget = int((free + cached) * share)

    def record(self, call: Callable[[], Any]) -> Recording:
        """Captures the call in a memory pool of its own, so that dropping the graph frees its memory."""
        graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
        torch.cuda.current_stream(self._device).synchronize()
        self.release()  # a pool cannot use what the allocator has cached, and a capture cannot free it
        # Before and after, so that cuBLAS's workspace lies in this pool, and in no other graph's.
        torch._C._cuda_clearCublasWorkspaces()
        with torch.cuda.stream(self._stream):
            # The engine's other threads may use the GPU meanwhile.
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                with self._mode():
                    output = call()
            finally:
                self._end(graph, pool)
        size = sum(part["total_size"] for part in torch.cuda.memory_snapshot() if part["segment_pool_id"] == pool)
        return Recording(graph.replay, output, size)

    def _end(self, graph: torch.cuda.CUDAGraph, pool: tuple[int, int]) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            # PyTorch leaves its allocator and its random generator in their state for capturing.
            with contextlib.suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(self._device.index, pool)
            blank = torch.cuda.CUDAGraph()
            blank.capture_begin(capture_error_mode="thread_local")
            torch.zeros(1, device=self._device)
            blank.capture_end()
            raise
        finally:
            torch._C._cuda_clearCublasWorkspaces()

    def timed(self, call: Callable[[], Any]) -> tuple[Any, float]:
        stream = torch.cuda.current_stream(self._device)
        stream.synchronize()
        started = time.perf_counter()
        output = call()
        stream.synchronize()
        return output, time.perf_counter() - started

    def release(self) -> None:
        torch.cuda.empty_cache()
