"""Puts `StreamingCodec` in the place of the engine's CUDA graphs for the codec, and sizes chunks for each request."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.sampling_params import RequestOutputKind
from vllm_omni.model_executor.stage_input_processors.chunk_size_utils import parse_chunk_ramp

from omni_sm_serve.logs import log
from omni_sm_serve.plugins.models.qwen3_tts.codec import Capture, StreamingCodec
from omni_sm_serve.plugins.models.qwen3_tts.verify import check_close

_STREAM = "omni_sm_stream"


def use_our_codec(enable_cudagraph: Callable[..., None], decoder: Any, **options: Any) -> None:
    if options["async_chunk"]:
        try:
            attach(decoder, functools.partial(_as_cuda_graph, torch.cuda.graph_pool_handle()))
            log.info("The codec decodes each frame once, in CUDA graphs.")
            return
        except Exception as error:
            log.warning("The engine's own codec is used, which is slower, because ours failed: %r", error)
    enable_cudagraph(decoder, **options)


def send_in_fitting_chunks(
    send: Callable[..., Any], transfer_manager: Any, multimodal_output: Any, request: Any, **options: Any
) -> Any:
    settings = transfer_manager.connector.config
    transfer_manager._ramp_parsed = ramp_for(request, settings.get("extra", settings))
    return send(transfer_manager, multimodal_output, request, **options)


def ramp_for(request: Any, settings: dict[str, Any]) -> list[int] | None:
    """Returns the sizes of a request's first chunks. The engine would give all requests the deploy file's ramp."""
    ramp: list[int] | None = parse_chunk_ramp(settings)
    if ramp is None or "initial_codec_chunk_frames" in getattr(request.additional_information, "entries", ()):
        return None
    is_streamed = getattr(request.sampling_params, "output_kind", None) != RequestOutputKind.FINAL_ONLY
    return ramp if is_streamed else [int(settings.get("codec_chunk_frames", 25))]


def attach(decoder: Any, capture: Capture) -> None:
    """Makes the decoder use a `StreamingCodec`. Raises unless that gives the sound of decoding all at once."""
    decode_as_before = decoder.batched_chunked_decode
    with torch.inference_mode():
        _verify(codec := StreamingCodec(_own_copy(decoder), capture), decoder)

    def decode(codes: Tensor, lengths: list[int], caches: list[dict[str, Any]], **options: Any) -> Any:
        if any(cache.get("_is_dummy_run") for cache in caches):
            return decode_as_before(codes, lengths, caches=caches, **options)
        context = [0 if _STREAM in cache else _unheard_frames(cache) for cache in caches]
        for cache in caches:  # the engine drops a request's cache when the request ends
            cache[_STREAM] = cache.get(_STREAM) or codec.new_stream()
        chunks = [codes[row, :, :length] for row, length in enumerate(lengths)]
        sounds = codec.decode(chunks, [cache[_STREAM] for cache in caches])
        return [sound[frames * decoder.total_upsample :] for sound, frames in zip(sounds, context, strict=True)]

    decoder.batched_chunked_decode = torch.inference_mode()(decode)


def _unheard_frames(cache: dict[str, Any]) -> int:
    """Returns how many frames at the start of a request's first chunk are only context.

    They are the codes of a cloned voice's clip. Without a clip, the engine's second model runner has the talker itself
    send the sound of the first frame.
    """
    return int(cache["prefix_frames"] or cache.get("skip_first_audio", False))


def _own_copy(decoder: Any) -> Any:
    """Returns a copy, in float16 instead of float32 on a GPU. cuDNN rounds float32 to as many digits anyway."""
    own = copy.deepcopy(decoder)
    if decoder.dtype == torch.float32 and decoder.device.type == "cuda":
        own.half().quantizer = decoder.quantizer  # its tables are sums and counts, which need the wider range
    return own


def _verify(codec: StreamingCodec, decoder: Any) -> None:
    config, stream = decoder.config, codec.new_stream()
    sizes = [2, 3, 8, 16, config.sliding_window]
    shape = (config.num_quantizers, sum(sizes))
    codes = torch.randint(config.codebook_size, shape, generator=torch.Generator().manual_seed(0)).to(decoder.device)
    made = torch.cat([codec.decode([chunk], [stream])[0] for chunk in codes.split(sizes, dim=1)])
    check_close(made, decoder(codes[None])[0, 0])


def _as_cuda_graph(pool: Any, call: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Captures the call. The graphs share one pool of memory, so each result is valid only until the next replay."""
    call()  # cuDNN and Triton choose their kernels, which they cannot do during a capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
        output = call()

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay
