"""Adapts vLLM-Omni's autoregressive workers and runners to a CPU, with vLLM's CPU runner as a base class."""

import vllm.v1.worker.cpu.shm  # noqa: F401  # isort: skip  # replaces CUDA streams, events and pinned memory

from typing import Any

import torch
from vllm.model_executor.layers import utils as layer_utils
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.worker.cpu_model_runner import CPUModelRunner
from vllm.v1.worker.gpu_worker import init_worker_distributed_environment
from vllm.v1.worker.worker_base import CompilationTimes
from vllm_omni.worker.gpu_ar_model_runner import GPUARModelRunner
from vllm_omni.worker.gpu_ar_worker import GPUARWorker
from vllm_omni.worker.gpu_generation_model_runner import GPUGenerationModelRunner
from vllm_omni.worker.gpu_generation_worker import GPUGenerationWorker

_KV_CACHE_BYTES = 32 * 2**20

layer_utils.check_cpu_sgl_kernel = lambda *args: False  # on a CPU with AMX, vLLM packs weights for an absent kernel


class ARRunner(GPUARModelRunner, CPUModelRunner):  # type: ignore[misc]
    def _bookkeeping_sync(self, *arguments: Any, **options: Any) -> Any:
        """Hides the seeded generators, which vLLM rewinds after each part of a long prompt. A CPU's cannot do that."""
        generators, self.input_batch.generators = self.input_batch.generators, {}
        try:
            return super()._bookkeeping_sync(*arguments, **options)
        finally:
            self.input_batch.generators = generators


class GenerationRunner(GPUGenerationModelRunner, CPUModelRunner):  # type: ignore[misc]
    pass


class OnCpu:
    """Replaces the steps of a worker that pick a GPU, measure its memory or capture graphs."""

    def init_device(self: Any) -> None:
        self.device = torch.device("cpu")
        self.use_v2_model_runner = False
        self.parallel_config.disable_custom_all_reduce = True
        init_worker_distributed_environment(
            self.vllm_config, self.rank, self.distributed_init_method, self.local_rank, "gloo"
        )
        set_random_seed(self.model_config.seed)
        self.model_runner = self.model_runner_cls(self.vllm_config, self.device)

    def determine_available_memory(self: Any) -> int:
        return self.cache_config.kv_cache_memory_bytes or _KV_CACHE_BYTES

    def compile_or_warm_up_model(self) -> Any:
        return CompilationTimes(language_model=0.0, encoder=0.0)


class ARWorker(OnCpu, GPUARWorker):  # type: ignore[misc]
    model_runner_cls = ARRunner

    def determine_available_memory(self) -> int:
        self.model_runner._dummy_run(8, is_profile=True)  # Qwen2.5-Omni's talker sets its voice in its first pass
        return super().determine_available_memory()


class GenerationWorker(OnCpu, GPUGenerationWorker):  # type: ignore[misc]
    model_runner_cls = GenerationRunner
