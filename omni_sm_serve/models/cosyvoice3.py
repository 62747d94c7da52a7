"""CosyVoice3 makes speech in a cloned voice."""

from omni_sm_serve.models.family import Family, has_files

FAMILY = Family(
    "cosyvoice3",
    model_types=("cosyvoice3",),
    folder_names={"cosyvoice3": has_files("llm.pt", "flow.pt", "hift.pt", "speech_tokenizer_v3.onnx")},
)
