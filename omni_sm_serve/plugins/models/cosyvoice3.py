"""Refuses the requests that would end CosyVoice3's talker.

Unless the clip is in the same step, the talker looks every token up in its table of speech tokens, which is too short
for a text token.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from omni_sm_serve.plugins.models.inputs import check_values

# A step takes 8 prompts and 32,768 tokens. A byte is at most a token, and a clip at most 752. With more, a prompt could
# be split over two steps. The talker stops speaking before the end of such a text anyway.
_TEXT_BYTES = 3300


def check_prompt(prompt: Any, sampling: Sequence[Any], config: Any) -> Any:
    given = prompt if isinstance(prompt, Mapping) else {}
    clip = (given.get("multi_modal_data") or {}).get("audio")
    transcript = (given.get("mm_processor_kwargs") or {}).get("prompt_text")
    if not isinstance(clip, tuple) or not isinstance(transcript, str):
        raise ValueError("This model only turns text into speech, in a cloned voice. Use /v1/audio/speech.")
    check_values(clip[0], "ref_audio")
    if (size := len((given["prompt"] + transcript).encode())) > _TEXT_BYTES:
        raise ValueError(f"input and ref_text have {size:,} bytes together. The limit is {_TEXT_BYTES:,}.")
    return prompt
