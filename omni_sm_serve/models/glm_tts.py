"""GLM-TTS makes speech in a cloned voice."""

from omni_sm_serve.models.family import Family, has_files

FAMILY = Family("glm_tts", folder_names={"glm_tts": has_files("flow/flow.pt", "speech_tokenizer/config.json")})
