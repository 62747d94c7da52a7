"""Stable Audio Open makes sound effects and music from text."""

from typing import Any

from omni_sm_serve.models.family import (
    REMOTE_CODE,
    USUAL_SPEEDUPS,
    Family,
    Guidance,
    Preset,
    Traits,
    sampling_fields_but,
)

_SOUND = Traits(
    image_input="never",
    guidance=Guidance(usual=7),
    unread_fields=sampling_fields_but("guidance_scale"),
    speedups=(*USUAL_SPEEDUPS, "unpadded text", "short audio decoding"),
)


def _read_pipeline(pipeline: Any) -> dict[str, Any]:
    return {"sample_rate": int(pipeline.vae.config.sampling_rate)}


FAMILY = Family(
    "stable_audio",
    presets={"stable-audio-open": Preset("stabilityai/stable-audio-open-1.0", "audio", "ml.g6.xlarge", REMOTE_CODE)},
    pipelines={"StableAudioPipeline": _SOUND},
    read_pipeline=_read_pipeline,
    redundant_files=("model.safetensors", "model.ckpt", "vae_model.ckpt"),
)
