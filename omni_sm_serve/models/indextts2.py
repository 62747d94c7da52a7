"""IndexTTS 2 and 2.5 make speech in a cloned voice."""

from omni_sm_serve.models.family import Family, has_files

FAMILY = Family(
    "indextts2",
    folder_names={
        "indextts2_5": has_files("gpt.pth", "s2mel.pth", "multilingual_zh_ja_yue_char_del.tiktoken"),
        "indextts2": has_files("gpt.pth", "s2mel.pth", "bpe.model"),
    },
)
