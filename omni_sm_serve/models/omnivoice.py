"""OmniVoice makes speech in a single diffusion stage."""

from typing import Any

from omni_sm_serve.models.family import Family, Traits

_SPEECH = Traits(
    chat_obstacle="A chat reply would state twice this model's real sample rate.",
    denoisers=("generator.layers.0",),
    speedups=(),  # the engine has graphs of its own for it
)
# It was trained on codes, and knows these languages by their standard variety. The engine passes on any text.
_LANGUAGE_CODES = {"ar": "arb", "ne": "npi", "or": "ory", "tl": "fil", "ku": "kmr"}


def _read_pipeline(pipeline: Any) -> dict[str, Any]:
    return {"sample_rate": int(pipeline.sample_rate), "language_codes": tuple(_LANGUAGE_CODES.items())}


FAMILY = Family("omnivoice", pipelines={"OmniVoice*": _SPEECH}, read_pipeline=_read_pipeline)
