"""Adapts vLLM's CPU platform to run without the compiled kernels that its CUDA wheel lacks."""

from typing import Any

from vllm.platforms.cpu import CpuPlatform


class TorchCpuPlatform(CpuPlatform):  # type: ignore[misc]
    @classmethod
    def import_kernels(cls) -> None:
        from omni_sm_serve.plugins.cpu import kernels  # noqa: F401

    @classmethod
    def get_attn_backend_cls(cls, *args: Any, **kwargs: Any) -> str:
        return "omni_sm_serve.plugins.cpu.attention.PagedBackend"

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        parallel, compilation = vllm_config.parallel_config, vllm_config.compilation_config
        executor = parallel.distributed_executor_backend
        super().check_and_update_config(vllm_config)
        parallel.distributed_executor_backend = executor  # the base class asks for one more process for each stage
        compilation.custom_ops = ["none"]  # every layer takes its PyTorch path
        compilation.max_cudagraph_capture_size = 0  # the talker's runner cannot take None
