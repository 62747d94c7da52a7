"""Declares the features for the adapter of `--lora-backend distill`."""

from omni_sm_serve.plugin_api import FUSING, STAGES_SWITCH, SWITCH
from omni_sm_serve.plugins.feature import Feature, Patch

_DISTILLED = "omni_sm_serve.plugins.lora.distilled"
_LOADER = "vllm_omni.diffusion.model_loader.diffusers_loader:DiffusersPipelineLoader"

FEATURES = (
    Feature(
        "distilled adapters",
        SWITCH,
        needs=(FUSING,),
        patches=(
            Patch(
                f"{_LOADER}.load_weights",
                "(self, model, ...)",
                f"{_DISTILLED}:fuse_after_loading",
                "The engine fuses a distilled adapter on few pipelines, only at scale 1, and then takes no other.",
            ),
        ),
        uses=((_LOADER, "od_config"),),
    ),
    Feature(
        "distilled adapter check",
        STAGES_SWITCH,
        patches=(
            Patch(
                "vllm_omni.diffusion.worker.diffusion_worker:DiffusionWorker.init_lora_manager",
                "(self)",
                f"{_DISTILLED}:refuse_if_ignored",
                "On most pipelines the engine serves the base model in place of a distilled adapter.",
            ),
        ),
        uses=(("vllm_omni.diffusion.data:OmniDiffusionConfig", "lora_path lora_scale lora_backend"),),
    ),
)
