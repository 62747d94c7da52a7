"""Qwen2.5-Omni chats in text and speech, with a thinker, a talker and a decoder as its stages."""

from omni_sm_serve.models.family import Family, Preset

FAMILY = Family(
    "qwen2_5_omni",
    presets={"qwen2.5-omni": Preset("Qwen/Qwen2.5-Omni-3B", "chat", "ml.g6e.12xlarge")},
    model_types=("qwen2_5_omni",),
)
