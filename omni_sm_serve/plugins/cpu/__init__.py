"""Defines the entry points that run the engine on a CPU.

Every engine process loads them, so without OMNI_SM_CPU they do nothing.
"""

import os

from omni_sm_serve.settings import CPU_ENVIRONMENT, cpu_requested


def vllm_platform() -> str | None:
    if not cpu_requested():
        return None
    for name, value in CPU_ENVIRONMENT.items():  # `serve` has set them, but `vllm serve` run by hand has not
        os.environ.setdefault(name, value)
    return "omni_sm_serve.plugins.cpu.base_platform.TorchCpuPlatform"


def omni_platform() -> str | None:
    return "omni_sm_serve.plugins.cpu.platform.CpuOmniPlatform" if vllm_platform() else None
