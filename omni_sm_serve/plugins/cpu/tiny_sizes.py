"""Builds a tiny checkpoint at its own sizes, where the engine has the full model's in its code.

Only a checkpoint that `omni_sm_serve.tiny` has marked is touched, and a model's modules are imported only for that one.
"""

import dataclasses
import functools
import json
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

from omni_sm_serve.plugin_api import CPU_SWITCH
from omni_sm_serve.plugins.feature import Feature, Patch
from omni_sm_serve.tiny.sizes import TINY_SIZES_FILE, TINY_SIZES_KEY, overlay

FEATURES = (
    Feature(
        "tiny sizes",
        CPU_SWITCH,
        patches=(
            Patch(
                "vllm_omni.diffusion.model_loader.diffusers_loader:initialize_model",
                "(od_config)",
                f"{__name__}:build_pipeline",
                "Z-Image's transformer and BAGEL's VAE are built at full size, whatever the checkpoint says.",
            ),
            Patch(
                "vllm.model_executor.model_loader.base_loader:initialize_model",
                "(vllm_config, ...)",
                f"{__name__}:build_stage",
                "BAGEL's first stage has its own copy of the VAE's encoder.",
            ),
            Patch(
                "vllm_omni.transformers_utils.configs.cosyvoice3:CosyVoice3Config.__init__",
                "(self, ...)",
                f"{__name__}:configure_cosyvoice3",
                "CosyVoice3's sizes are all in this class.",
            ),
            Patch(
                "vllm.multimodal.processing:BaseMultiModalProcessor.__init__",
                "(self, info, ...)",
                f"{__name__}:build_processor",
                "CosyVoice3's processor downloads its speech tokenizer, unless a file has the published checksum.",
            ),
        ),
    ),
)


def build_pipeline(initialize: Callable[[Any], Any], od_config: Any) -> Any:
    build, sizes = functools.partial(initialize, od_config), _sizes_in(od_config.model)
    if sizes and od_config.model_class_name == "ZImagePipeline":
        from vllm_omni.diffusion.models.z_image import pipeline_z_image

        small = functools.partial(pipeline_z_image.ZImageTransformer2DModel, **sizes)
        return _build_with(pipeline_z_image, "ZImageTransformer2DModel", small, build)
    if sizes and od_config.model_class_name == "BagelPipeline":
        from vllm_omni.diffusion.models.bagel import pipeline_bagel

        _switch_autocast_on(pipeline_bagel)
        return _build_bagel(pipeline_bagel, sizes, build)
    return build()


def build_stage(initialize: Callable[..., Any], vllm_config: Any, **options: Any) -> Any:
    build, config = functools.partial(initialize, vllm_config, **options), vllm_config.model_config
    if config.hf_config.model_type == "bagel" and (sizes := _sizes_in(config.model)):
        from vllm_omni.model_executor.models.bagel import bagel

        return _build_bagel(bagel, sizes, build)
    return build()


def configure_cosyvoice3(initialize: Callable[..., None], config: Any, **given: Any) -> None:
    initialize(config, **given)
    overlay(vars(config), given.get(TINY_SIZES_KEY, {}))


def build_processor(
    initialize: Callable[..., None], processor: Any, info: Any, *arguments: Any, **options: Any
) -> None:
    if hasattr(info.ctx.model_config.hf_config, TINY_SIZES_KEY):
        import s3tokenizer

        s3tokenizer.load_model = _random_speech_tokenizer
    initialize(processor, info, *arguments, **options)


def _sizes_in(model: str) -> dict[str, Any]:
    file = Path(model, TINY_SIZES_FILE)
    return json.loads(file.read_text()) if file.is_file() else {}


def _build_with(module: Any, name: str, stand_in: object, build: Callable[[], Any]) -> Any:
    original = getattr(module, name)
    setattr(module, name, stand_in)
    try:
        return build()
    finally:
        setattr(module, name, original)


def _build_bagel(module: Any, sizes: dict[str, Any], build: Callable[[], Any]) -> Any:
    import torch

    def convolve_in_float32(layer: Any, x: Any, weight: Any, bias: Any) -> Any:
        with torch.autocast("cpu", enabled=False):
            bias = bias if bias is None else bias.float()
            return torch.nn.Conv2d._conv_forward(layer, x.float(), weight.float(), bias).to(x.dtype)

    small = dataclasses.replace(module.default_ae_params(), **sizes)
    model = _build_with(module, "default_ae_params", lambda: small, build)
    for layer in model.vae.modules():
        if isinstance(layer, torch.nn.Conv2d):  # which takes minutes in bfloat16
            layer._conv_forward = types.MethodType(convolve_in_float32, layer)
    return model


def _switch_autocast_on(module: Any) -> None:
    """Gives BAGEL's pipeline the autocast that it switches off on a CPU, and without which its types do not agree."""
    import torch

    def autocast(device_type: str, enabled: bool, dtype: Any) -> Any:
        return torch.autocast(device_type, dtype=dtype)

    module.torch = types.SimpleNamespace(**vars(torch) | {"autocast": autocast})


def _random_speech_tokenizer(name: str) -> Any:
    import s3tokenizer
    import torch

    small = s3tokenizer.model_v3.ModelConfigV3(n_audio_state=64, n_audio_head=1, n_audio_layer=1)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return s3tokenizer.S3TokenizerV3(name, small)
