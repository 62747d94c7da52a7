"""Stable Audio Open makes sound effects and music from text."""

from typing import Any

from omni_sm_serve.models.family import Family, Traits


def _read_pipeline(pipeline: Any) -> dict[str, Any]:
    return {"sample_rate": int(pipeline.vae.config.sampling_rate)}


FAMILY = Family(
    "stable_audio", pipelines={"StableAudioPipeline": Traits(image_input="never")}, read_pipeline=_read_pipeline
)
