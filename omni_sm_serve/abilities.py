"""What a model can do. None stands for "not known", and then no request is refused for it."""

import re
from dataclasses import dataclass
from typing import Any, Literal

# By the engine's name of a pipeline, what it does not declare. tests/plugin/test_abilities.py compares with its source.
TEXT_ONLY = frozenset(
    [
        "StableDiffusion3Pipeline",
        "StableDiffusionXLPipeline",
        "FluxPipeline",
        "QwenImagePipeline",
        "ErnieImagePipeline",
        "OvisImagePipeline",
        "HiDreamImagePipeline",
        "Krea2Pipeline",
        "LongCatImagePipeline",
        "HunyuanVideo15Pipeline",
        "SanaVideoPipeline",
        "StableAudioPipeline",
    ]
)
NEEDS_IMAGE = frozenset(
    [
        "QwenImageEditPipeline",
        "QwenImageLayeredPipeline",
        "LongCatImageEditPipeline",
        "WanImageToVideoPipeline",
        "WanS2VPipeline",
        "WanI2VDMD2Pipeline",
        "HunyuanVideo15ImageToVideoPipeline",
        "SanaImageToVideoPipeline",
    ]
)
READS_MASK = frozenset({"Flux2KleinPipeline"})
MASKED_PIXELS = 1024 * 1024  # it shrinks a larger image, and with a mask the result must be of that size
USES_ALPHA = frozenset({"QwenImageLayeredPipeline"})
# The engine gives these one frame unless it is told more, so that their own default never applies.
_USUAL_FRAMES = {"Wan(?!S2V)": 81, "HunyuanVideo15|LTX2": 121, "Helios": 132, "LongCatVideo": 93}
# Chat cannot write a video, and labels OmniVoice's sound with twice its rate.
_FAILS_IN_CHAT = re.compile("Wan|OmniVoice")
_CHOOSES_LENGTH = re.compile("WanS2V|Sana|Cosmos|MiniMax|LingBot|Magi")


@dataclass(frozen=True)
class Abilities:
    # Of "image", "video", "audio" and "text".
    outputs: tuple[str, ...] | None = None
    image_input: Literal["never", "needed"] | None = None
    # For an edit's mask_image and reference_image.
    reads_mask: bool | None = None
    uses_alpha: bool | None = None
    size_multiple: int | None = None
    # Whether the model takes any other size for the next smaller multiple.
    rounds_size: bool = True
    max_pixels: int | None = None
    usual_frames: int | None = None
    chooses_length: bool = False
    sample_rate: int | None = None
    takes_chat: bool = True
    # Whether a render ends when its callers have left.
    stops_renders: bool = False
    # What chat hands to a diffusion stage. Its schema does not list them.
    chat_fields: tuple[str, ...] = ()


def of_pipeline(name: str) -> dict[str, Any]:
    """Fields of `Abilities`, for one of the engine's own pipelines on a tested version."""
    return {
        "image_input": "never" if name in TEXT_ONLY else "needed" if name in NEEDS_IMAGE else None,
        "reads_mask": name in READS_MASK,
        "uses_alpha": name in USES_ALPHA,
        "usual_frames": next((frames for start, frames in _USUAL_FRAMES.items() if re.match(start, name)), None),
        "takes_chat": not _FAILS_IN_CHAT.match(name),
        "chooses_length": bool(_CHOOSES_LENGTH.match(name)),
    }
