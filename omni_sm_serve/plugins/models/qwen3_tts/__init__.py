"""Guards Qwen3-TTS's talker, and speeds up its code predictor and its codec."""

from omni_sm_serve.plugins.models.qwen3_tts.prompts import check_prompt

__all__ = ["check_prompt", "install_speedups"]


def install_speedups() -> None:
    from omni_sm_serve.plugins.models.qwen3_tts import predictor, streaming

    streaming.patch()
    predictor.patch()
