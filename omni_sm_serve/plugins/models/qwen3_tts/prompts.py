"""Refuses the requests for which Qwen3-TTS's talker would raise an error, as that ends its stage for all callers."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from omni_sm_serve.plugins.models.inputs import check_values

PROMPT_KEYS = ("text", "speaker", "ref_audio", "voice_clone_prompt", "x_vector_only_mode")
# A hash of the clip. The talker caches its features by that.
_CLIP = "_qwen3_tts_ref_audio_cache_key"
_RATES = range(1024, 200_001)  # the talker needs 1,024 samples, and the engine takes clips from one second


def check_prompt(prompt: Any, sampling: Sequence[Any], config: Any) -> Any:
    given = prompt.get("additional_information") if isinstance(prompt, Mapping) else None
    if not given or not _first(given, "text"):
        raise ValueError("This model only turns text into speech. Use /v1/audio/speech.")
    task = _first(given, "task_type") or "CustomVoice"
    if task == "Base":
        return {**prompt, "additional_information": _checked_clone(given, config)}
    if _has_clip(given):
        raise ValueError(f"ref_audio is for cloning, and task_type {task} would ignore it. Leave one of them out.")
    if task == "CustomVoice":
        _check_speaker(str(_first(given, "speaker")), config)
    elif task != "VoiceDesign" or config.tts_model_type in ("base", "custom_voice"):
        raise ValueError(f"This model of Qwen3-TTS does not take task_type {task}.")
    return prompt


def _has_clip(given: Mapping[str, Any]) -> bool:
    return _CLIP in given or "ref_audio" in given


def _first(given: Mapping[str, Any], name: str) -> Any:
    values = given.get(name)
    return values[0] if isinstance(values, list) and values else None


def _check_speaker(speaker: str, config: Any) -> None:
    """Raises unless the model has the voice. Without one, 0.28 asks for Vivian, whom only the stock model has."""
    speakers = sorted(name.lower() for name in config.talker_config.spk_id or ())
    if speaker.lower().strip() in speakers:
        return
    if speakers:
        raise ValueError(f"Choose a voice. This model has: {', '.join(speakers)}.")
    raise ValueError("This model has no voice of its own. Send ref_audio, or choose a voice from /v1/audio/voices.")


def _checked_clone(given: Mapping[str, Any], config: Any) -> Mapping[str, Any]:
    embedding = _first(given, "voice_clone_prompt")
    if not embedding and not _has_clip(given):
        _check_precomputed(given)
        return given
    if config.tts_model_type in ("custom_voice", "voice_design"):  # these have no speaker encoder
        raise ValueError("This model cannot clone a voice. That takes the Base model of Qwen3-TTS.")
    if embedding and _has_clip(given):  # the talker would keep the embedding as that clip's, for all callers
        raise ValueError("Send speaker_embedding, or a clip or stored voice, not both.")
    if embedding:
        check_values(embedding.get("ref_spk_embedding"), "speaker_embedding")
        return given
    if not isinstance(clip := _first(given, "ref_audio"), list):  # the talker would die unless it has the clip cached
        raise ValueError("The engine has left ref_audio out. Run `omni-sm-serve doctor`, and see its guards.")
    _check_clip(*clip)
    # With a name, the talker looks for the voice by that name alone, and not by its clip.
    return {name: value for name, value in given.items() if name != "speaker"}


def _check_precomputed(given: Mapping[str, Any]) -> None:
    """Raises if a precomputed voice is asked for in another mode than its own. Only the in-context mode has codes."""
    if bool(_first(given, "x_vector_only_mode")) == ("ref_code_length" in given):
        raise ValueError("This voice was precomputed with another x_vector_only_mode. Leave that field out.")


def _check_clip(samples: Any, rate: int) -> None:
    if isinstance(samples, Mapping):  # later engines pack the array
        samples = np.frombuffer(samples["data"], samples["dtype"]).reshape(samples["shape"])
    check_values(samples, "ref_audio")
    if rate not in _RATES:
        raise ValueError(f"ref_audio has {rate:,} samples a second. The model takes {_RATES[0]:,} to {_RATES[-1]:,}.")


def forget_clip(_: Callable[..., None], speech: Any, request_id: str) -> None:
    """Keeps the engine from noting a clip as cached, so that it sends the clip with every request."""
    speech._discard_ref_audio_artifact_warmup(request_id)
