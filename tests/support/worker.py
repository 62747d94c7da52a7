"""The engine's own diffusion worker in this process, with no server around it. Needs OMNI_SM_CPU before the import."""

import gc
from pathlib import Path

import torch
from PIL import Image
from vllm.lora.request import LoRARequest
from vllm_omni.diffusion.data import DiffusionParallelConfig, OmniDiffusionConfig
from vllm_omni.diffusion.distributed.parallel_state import destroy_model_parallel
from vllm_omni.diffusion.registry import get_diffusion_pre_process_func
from vllm_omni.diffusion.request import OmniDiffusionRequest
from vllm_omni.diffusion.worker.diffusion_worker import DiffusionWorker
from vllm_omni.inputs.data import OmniDiffusionSamplingParams
from vllm_omni.plugins import load_omni_general_plugins

from omni_sm_serve.adapters.files import cache_id
from omni_sm_serve.adapters.inspection import Adapter, inspect_adapter
from omni_sm_serve.adapters.layers import ModelLayers
from omni_sm_serve.adapters.stack import stack_of


def request_for(*scaled):
    """The request and the scale that the gateway would send for these pairs of a path and a scale."""
    if not scaled:
        return None, 1.0
    adapters = [(Adapter("test", str(path), cache_id(str(path))), scale) for path, scale in scaled]
    adapter, scale = adapters[0] if len(adapters) == 1 else (stack_of(adapters), 1.0)
    return LoRARequest(adapter.name, adapter.id, adapter.path), scale


class Worker:
    def __init__(self, model, dtype=torch.float32, rank=0, ranks=1, port=None, **options):
        load_omni_general_plugins()
        self.model = Path(model)
        self.config = OmniDiffusionConfig.from_kwargs(
            model=str(model),
            dtype=dtype,
            enforce_eager=True,
            num_gpus=ranks,
            parallel_config=DiffusionParallelConfig(tensor_parallel_size=ranks),
            **options,
        )
        self.config.enrich_config()
        self.config.master_port = port or self.config.master_port
        gc.freeze()  # the engine collects garbage four times as it loads a model, a second each
        destroy_model_parallel()  # of the worker before; this one makes the same groups again
        self.engine = DiffusionWorker(rank, rank, self.config)
        self.pipeline, self.manager = self.engine.model_runner.pipeline, self.engine.lora_manager

    @property
    def way(self):
        return self.engine.omni_sm_lora_way()["way"]

    def fault_of(self, path):
        """What the worker says when the gateway has it place an adapter."""
        return self.engine.omni_sm_place_adapter(str(path), cache_id(str(path)))["fault"]

    def check_as_gateway(self, path):
        inspect_adapter("test", str(path), ModelLayers.read(str(self.model))).check(self.way, "")

    def use(self, *scaled):
        self.manager.set_active_adapter(*request_for(*scaled))

    def weights(self):
        return {name: value.detach().clone() for name, value in self.pipeline.named_parameters()}

    def render(self, *scaled, prompt="a red fox", negative=None, request_id="test", **more):
        lora, scale = request_for(*scaled)
        usual = {"height": 32, "width": 32, "num_frames": 1, "num_inference_steps": 4, "seed": 7}
        settings = OmniDiffusionSamplingParams(**usual | more, lora_request=lora, lora_scale=scale)
        prompt = {"prompt": prompt} | ({"negative_prompt": negative} if negative else {})
        if "Kontext" in self.config.model_class_name:
            prompt["multi_modal_data"] = {"image": Image.linear_gradient("L").resize((32, 32)).convert("RGB")}
        request = OmniDiffusionRequest(prompt=prompt, sampling_params=settings, request_id=request_id)
        prepare = get_diffusion_pre_process_func(self.config)
        result = self.engine.execute_model(prepare(request) if prepare else request, self.config)
        assert not result.error
        return result.media.video.tensor if result.output is None else result.output  # a video, from 0.30


def differing(weights, others):
    """The names of the parameters that are not the same, bit for bit."""
    return [name for name in weights if not torch.equal(weights[name], others[name])]


def assert_equals_merged(worker, merged, *scaled):
    """`merged` has the change in its checkpoint. Fused weights are compared too, as a render hides a small error."""
    base, expected, result = worker.render(), merged.render(), worker.render(*scaled)
    change = (expected - base).abs().max()
    assert change > 1e-4
    assert (result - expected).abs().max() < change / 100
    if worker.way == "fused":
        torch.testing.assert_close(worker.weights(), merged.weights(), rtol=1e-5, atol=1e-5)
