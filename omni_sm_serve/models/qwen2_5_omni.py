"""Qwen2.5-Omni chats in text and speech, with a thinker, a talker and a decoder as its stages."""

from omni_sm_serve.models.family import Family

FAMILY = Family("qwen2_5_omni", model_types=("qwen2_5_omni",))
