"""Guards Qwen3-TTS's talker, and speeds up its code predictor and its codec."""

from omni_sm_serve.plugin_api import GRAPHS_SWITCH, REQUEST_CHECKS, STAGES_SWITCH
from omni_sm_serve.plugins.feature import Feature, Patch, mentions
from omni_sm_serve.plugins.models.qwen3_tts.prompts import PROMPT_KEYS, check_prompt

__all__ = ["FEATURES", "check_prompt"]

_MODEL = "vllm_omni.model_executor.models.qwen3_tts"
_DECODER = f"{_MODEL}.tokenizer_12hz.modeling_qwen3_tts_tokenizer_v2:Qwen3TTSTokenizerV2Decoder"
_PREDICTOR = "vllm_omni.model_executor.models.common.qwen3_code_predictor"
_SEND_CHUNK = "vllm_omni.model_executor.stage_input_processors.qwen3_tts:talker2code2wav_async_chunk"
_SPEECH = "vllm_omni.entrypoints.openai.serving_speech"
_SPEECH_ADAPTER = "vllm_omni.entrypoints.openai.tts_adapters.qwen3_tts"


def _check_prompt_keys() -> None:
    """Raises if the talker no longer reads a key that `check_prompt` looks at, as a check would then pass anything."""
    for key in PROMPT_KEYS:
        if not mentions(f"{_MODEL}.prompt_embeds_builder", f'"{key}"'):
            raise LookupError(f"the talker reads no {key!r} in its prompt")


FEATURES = (
    Feature(
        "Qwen3-TTS voices",
        STAGES_SWITCH,
        guards="qwen3_tts",
        in_api_only=True,
        needs=(REQUEST_CHECKS,),
        check=_check_prompt_keys,
    ),
    Feature(
        "Qwen3-TTS clips",
        STAGES_SWITCH,
        guards="qwen3_tts",
        in_api_only=True,
        patches=(
            Patch(
                f"{_SPEECH}:OmniOpenAIServingSpeech._mark_ref_audio_artifact_ready_for_request",
                "(self, request_id)",
                f"{__name__}.prompts:forget_clip",
                "The engine leaves out a clip that it believes the talker to have cached, and the stage dies without "
                "it. That belief is wrong with several replicas, and after a refused request.",
                is_needed=lambda: mentions(_SPEECH, "_artifact_ready") or mentions(_SPEECH_ADAPTER, "artifact_only"),
            ),
        ),
        uses=((f"{_SPEECH}:OmniOpenAIServingSpeech", "_discard_ref_audio_artifact_warmup"),),
    ),
    Feature(
        "Qwen3-TTS endings",
        STAGES_SWITCH,
        guards="qwen3_tts",
        in_api_only=True,
        patches=(
            Patch(
                f"{_SPEECH_ADAPTER}:Qwen3TTSAdapter.apply_sampling_overrides",
                "(self, sampling_params_list, request, prompt, ...)",
                f"{__name__}.endings:note_callers_limit",
                "Base answers with a 500 when the caller's own max_new_tokens ends its speech.",
            ),
            Patch(
                f"{_SPEECH_ADAPTER}:Qwen3TTSAdapter.validate_generation",
                "(self, tts_params, stage0_finish_reason, output_tokens)",
                f"{__name__}.endings:check_ending",
                "Speech that any other limit has cut is a 200 on the other checkpoints.",
            ),
        ),
        uses=((_SPEECH_ADAPTER, "QWEN3_TTS_EFFECTIVE_MAX_TOKENS_KEY Qwen3TTSCodecLimitError"),),
    ),
    Feature(
        "Qwen3-TTS codec",
        GRAPHS_SWITCH,
        patches=(
            Patch(
                f"{_DECODER}.enable_cudagraph",
                "(self, ..., async_chunk)",
                f"{__name__}.streaming:use_our_codec",
                "The engine decodes the frames before a chunk again with every chunk.",
            ),
            Patch(
                _SEND_CHUNK,
                "(transfer_manager, multimodal_output, request, ...)",
                f"{__name__}.streaming:send_in_fitting_chunks",
                "The engine gives every request the small first chunks that only a stream gains by.",
            ),
        ),
        uses=((_DECODER, "batched_chunked_decode total_upsample"),),
    ),
    Feature(
        "Qwen3-TTS predictor",
        GRAPHS_SWITCH,
        patches=(
            Patch(
                "vllm_omni.worker.gpu_model_runner:OmniGPUModelRunner._init_talker_mtp",
                "(self)",
                f"{__name__}.predictor:use_our_predictor",
                "The engine's code predictor has no key-value cache, and one source of noise for all requests.",
                is_needed=lambda: not mentions(_PREDICTOR, "code_predictor_kv_cache"),
            ),
        ),
    ),
)
