"""Implements vLLM-Omni's platform interface for a machine with no accelerator. Only engine processes import this."""

from typing import Any

import psutil
import torch
from vllm_omni.platforms.interface import OmniPlatform, OmniPlatformEnum

from omni_sm_serve.plugins.cpu.base_platform import TorchCpuPlatform


class CpuOmniPlatform(OmniPlatform, TorchCpuPlatform):  # type: ignore[misc]
    _omni_enum = OmniPlatformEnum.OOT

    @classmethod
    def get_diffusion_attn_backend_cls(cls, *args: Any, **kwargs: Any) -> str:
        return "vllm_omni.diffusion.attention.backends.sdpa.SDPABackend"

    @classmethod
    def get_omni_ar_worker_cls(cls) -> str:
        return "omni_sm_serve.plugins.cpu.workers.ARWorker"

    @classmethod
    def get_omni_generation_worker_cls(cls) -> str:
        return "omni_sm_serve.plugins.cpu.workers.GenerationWorker"

    @classmethod
    def get_default_stage_config_path(cls) -> str:
        return "vllm_omni/deploy"

    @classmethod
    def get_torch_device(cls, local_rank: int | None = None) -> Any:
        return torch.device("cpu")

    @classmethod
    def get_device_count(cls) -> int:
        return 1

    @classmethod
    def get_free_memory(cls, device: Any = None) -> int:
        return cls.get_device_memory()[0]

    @classmethod
    def get_device_memory(cls, device: Any = None) -> tuple[int, int]:
        memory = psutil.virtual_memory()
        return memory.available, memory.total

    # These methods query, synchronise or clear an accelerator, so here they are stubs.
    supports_torch_inductor = is_available = staticmethod(lambda: False)
    max_memory_reserved = max_memory_allocated = staticmethod(lambda: 0)
    get_device_version = synchronize = empty_cache = reset_peak_memory_stats = staticmethod(lambda: None)
