"""Models that the engine recognises only by their directory's name. On SageMaker that is always `model`."""

import os

# The engine's name for a pipeline, and files that only its checkpoints have. The first that fits counts.
_SIGNS = {
    "cosyvoice3": ("llm.pt", "flow.pt", "hift.pt", "speech_tokenizer_v3.onnx"),
    "indextts2_5": ("gpt.pth", "s2mel.pth", "multilingual_zh_ja_yue_char_del.tiktoken"),
    "indextts2": ("gpt.pth", "s2mel.pth", "bpe.model"),
}


def pipeline_of(model: str) -> str | None:
    for name, files in _SIGNS.items():
        if all(os.path.isfile(f"{model}/{file}") for file in files):
            return name
    return None
