"""The abilities that depend on a checkpoint, and not only on its pipeline's class."""

import re
from typing import Any

_PACKS_TWO_BY_TWO = re.compile("Flux|QwenImage|ZImage")


def of_pipeline(pipeline: Any) -> dict[str, Any]:
    """Fields of `Abilities`."""
    name = type(pipeline).__name__
    if name == "StableDiffusion3Pipeline":
        return {"size_multiple": pipeline.vae_scale_factor * pipeline.patch_size, "rounds_size": False}
    if _PACKS_TWO_BY_TWO.match(name) and hasattr(pipeline, "vae_scale_factor"):
        return {"size_multiple": pipeline.vae_scale_factor * 2, "rounds_size": name != "ZImagePipeline"}
    if name in ("Wan22Pipeline", "Wan22I2VPipeline", "Wan22VACEPipeline"):
        # Only the checkpoints for text and image have a use for one.
        text_only = {"image_input": "never"} if name == "Wan22Pipeline" and not pipeline.expand_timesteps else {}
        return {"size_multiple": pipeline.vae_scale_factor_spatial * 2, **text_only}
    if name == "StableAudioPipeline":
        return {"sample_rate": int(pipeline.vae.config.sampling_rate)}
    if name == "OmniVoicePipeline":
        return {"sample_rate": int(pipeline.sample_rate)}
    return {}
