"""Nemotron VoiceChat holds a spoken conversation."""

import os
from pathlib import Path

from omni_sm_serve.models.family import Family


def _has_its_config(folder: Path) -> bool:
    """Returns whether config.json is NeMo's for this model. Its files have the names that any checkpoint's have."""
    config = folder / "config.json"
    return os.path.isfile(config) and all(key in config.read_bytes() for key in (b'"stt"', b'"speech_generation"'))


FAMILY = Family("nemotron_voicechat", folder_names={"nemotron_voicechat": _has_its_config})
