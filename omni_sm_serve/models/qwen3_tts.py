"""Qwen3-TTS makes speech with a talker and a codec as its stages. Each checkpoint gets its voices in one way."""

from typing import Any

from omni_sm_serve.models.family import Family, Preset, Streaming

_CHECKPOINTS: dict[str, dict[str, Any]] = {
    "custom_voice": {"voice_source": "built_in"},
    "voice_design": {"voice_source": "description", "task_type": "VoiceDesign"},
    "base": {"voice_source": "clip"},
}
# A frame is 80 ms. The engine's file sends one frame and then 25, so a player runs dry after the first. With this ramp
# each chunk is made while the earlier ones play, as long as a frame takes under 47 ms.
_STREAMING = Streaming(
    "qwen3_tts.yaml",
    {"codec_chunk_ramp": [2, 2, 4, 4, 8, 16, 25]},
    without_them="streamed speech may fall silent after its first 80 ms",
)
_NO_SUCH_VOICE = (
    "Invalid voice, or none: this model has no built-in voices, and so no CustomVoice task. GET /v1/audio/voices lists "
    "the voices. Without a voice, task_type 'Base' takes ref_audio and 'VoiceDesign' instructions, each on its own "
    "model."
)


def _read_config(config: Any) -> dict[str, Any]:
    dialects = tuple(name.lower() for name in config.talker_config.codec_language_id or () if "_" in name)
    return {"sample_rate": 24_000, "dialects": dialects} | _CHECKPOINTS.get(config.tts_model_type, {})


FAMILY = Family(
    "qwen3_tts",
    presets={
        "qwen3-tts-customvoice": Preset("Qwen/Qwen3-TTS-12Hz-1.7B-CustomVoice", "speech", "ml.g6.xlarge"),
        "qwen3-tts-base": Preset("Qwen/Qwen3-TTS-12Hz-1.7B-Base", "speech", "ml.g6.xlarge"),
    },
    model_types=("qwen3_tts",),
    read_config=_read_config,
    streaming=_STREAMING,
    min_output_tokens=2,  # the talker hangs with room for one
    # How Base answers a voice that it does not know: on 0.28 while it holds none, and on 0.30 always.
    clearer_errors={
        r"(This model|Qwen3-TTS Base checkpoint) does not support (task_type=')?CustomVoice.*": _NO_SUCH_VOICE
    },
    token_limit_errors=("did not emit codec EOS",),
)
