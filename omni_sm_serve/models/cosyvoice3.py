"""CosyVoice3 makes speech in a cloned voice."""

from omni_sm_serve.models.family import REMOTE_CODE, Family, Preset, has_files

FAMILY = Family(
    "cosyvoice3",
    presets={"cosyvoice3": Preset("FunAudioLLM/Fun-CosyVoice3-0.5B-2512", "speech", "ml.g6e.xlarge", REMOTE_CODE)},
    model_types=("cosyvoice3",),
    read_config=lambda config: {"voice_source": "clip", "needs_transcript": True},
    folder_names={"cosyvoice3": has_files("llm.pt", "flow.pt", "hift.pt", "speech_tokenizer_v3.onnx")},
)
