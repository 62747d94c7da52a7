"""Qwen3-TTS's codec, decoded chunk by chunk, against the engine's decoding of a whole reply."""

import random
from collections import Counter, defaultdict
from types import SimpleNamespace

import pytest
import torch

WINDOW, SAMPLES = 72, 12


@pytest.fixture
def streaming():
    from omni_sm_serve.plugins.models.qwen3_tts import streaming

    return streaming


@pytest.fixture
def decoder(streaming):
    from vllm_omni.model_executor.models.qwen3_tts.tokenizer_12hz import modeling_qwen3_tts_tokenizer_v2 as modeling

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "head_dim": 8, "latent_dim": 16, "decoder_dim": 16}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 2, "num_quantizers": 4}
    sizes |= {"upsample_rates": (3, 2), "upsampling_ratios": (2,)}
    config = modeling.Qwen3TTSTokenizerV2DecoderConfig(codebook_dim=16, sliding_window=WINDOW, **sizes)
    decoder = modeling.Qwen3TTSTokenizerV2Decoder._from_config(config).eval().requires_grad_(False)
    for name, weight in decoder.named_parameters():  # so that every layer, and every bias, shows in the sound
        if name.endswith(("scale", "gamma")):
            weight.fill_(1)
        elif name.endswith("embedding_sum"):
            weight.normal_()
        elif name.endswith("bias"):
            weight.normal_(std=0.02)
        elif weight.dim() > 1:
            weight.normal_(std=0.5 / weight[0].numel() ** 0.5)
    return decoder


def without_graphs(call):
    return call


def decoded(decoder, chunks, caches):
    lengths = [chunk.shape[1] for chunk in chunks]
    padded = torch.stack([torch.nn.functional.pad(chunk, (0, max(lengths) - chunk.shape[1])) for chunk in chunks])
    return decoder.batched_chunked_decode(padded, lengths, caches=caches, max_batch_size=4)


def test_requests_at_any_point_and_in_any_chunks_get_the_sound_of_their_whole_reply(streaming, decoder):
    streaming.attach(decoder, without_graphs)
    dice = random.Random(0)
    clips = [0, 0, 5, WINDOW, *[0] * 15]
    replies = [torch.randint(2048, (4, clip + (2 * WINDOW if row < 4 else 9))) for row, clip in enumerate(clips)]
    caches, sent, sounds = [{"prefix_frames": clip} for clip in clips], [0] * len(clips), [[] for _ in clips]
    while rows := [row for row, reply in enumerate(replies) if sent[row] < reply.shape[1]]:
        rows = [row for row in rows if dice.random() < 0.9] or rows
        ends = {row: max(sent[row], clips[row]) + dice.choice([1, 2, 3, 8, 13, 25, 30]) for row in rows}
        chunks = [replies[row][:, sent[row] : ends[row]] for row in rows]
        for row, sound in zip(rows, decoded(decoder, chunks, [caches[row] for row in rows]), strict=True):
            sounds[row].append(sound)
            sent[row] = ends[row]
    for reply, clip, pieces in zip(replies, clips, sounds, strict=True):
        expected = decoder(reply[None])[0, 0, clip * SAMPLES :]
        assert 0.001 < expected.std() < 0.5
        torch.testing.assert_close(torch.cat(pieces), expected, atol=1e-5, rtol=1e-4)


def test_first_frame_is_left_out_if_the_talker_has_sent_it(streaming, decoder):
    """The second model runner does so on a GPU. Only engines that have it know the flag."""
    codes = torch.randint(2048, (4, 6))
    expected = decoder(codes[None])[0, 0, SAMPLES:]
    if hasattr(decoder, "capture_first_audio_state_only"):
        (own,) = decoded(decoder, [codes], [{"prefix_frames": 0, "skip_first_audio": True}])
        torch.testing.assert_close(own.flatten(), expected, atol=1e-5, rtol=1e-4)
    streaming.attach(decoder, without_graphs)
    cache = {"prefix_frames": 0, "skip_first_audio": True}
    ours = torch.cat([decoded(decoder, [chunk], [cache])[0] for chunk in codes.split([1, 2, 3], dim=1)])
    torch.testing.assert_close(ours, expected, atol=1e-5, rtol=1e-4)


def test_codec_that_would_sound_wrong_is_not_used(streaming, decoder):
    with pytest.raises(ValueError, match="its result differs"):
        streaming.attach(decoder, lambda call: lambda: call().flip(-1))
    assert "batched_chunked_decode" not in vars(decoder)


def test_engines_dummy_run_keeps_no_stream(streaming, decoder):
    streaming.attach(decoder, without_graphs)
    cache = {"prefix_frames": 0, "_is_dummy_run": True}
    assert decoded(decoder, [torch.zeros(4, 3, dtype=torch.long)], [cache])[0].numel() == 3 * SAMPLES
    assert cache.keys() == {"prefix_frames", "_is_dummy_run"}


@pytest.mark.parametrize(
    ("kind", "own_first_chunk", "ramp", "expected"),
    [
        ("DELTA", None, [2, 4, 25], [2, 4, 25, 25, 4]),
        ("FINAL_ONLY", None, [2, 4, 25], [25, 25, 10]),
        ("DELTA", 7, [2, 4, 25], [7, 25, 25, 3]),
        ("FINAL_ONLY", None, None, [1, 25, 25, 9]),
    ],
)
def test_only_streams_get_small_chunks(streaming, kind, own_first_chunk, ramp, expected):
    from vllm_omni.model_executor.stage_input_processors.qwen3_tts import talker2code2wav_async_chunk

    settings = {"codec_chunk_frames": 25, "initial_codec_chunk_frames": 1, "codec_chunk_ramp": ramp}
    sent, sizes = Counter(), []
    manager = SimpleNamespace(connector=SimpleNamespace(config=settings), code_prompt_token_ids=defaultdict(list))
    manager.put_req_chunk = manager.ramp_chunk_count = sent
    entries = {"initial_codec_chunk_frames": SimpleNamespace(list_data=[own_first_chunk])} if own_first_chunk else {}
    request = SimpleNamespace(
        external_req_id="a",
        is_finished=lambda: False,
        additional_information=SimpleNamespace(entries=entries),
        sampling_params=SimpleNamespace(output_kind=streaming.RequestOutputKind[kind]),
    )
    for frame in range(60):
        chunk = streaming.send_in_fitting_chunks(
            talker2code2wav_async_chunk,
            transfer_manager=manager,
            multimodal_output={"codes": {"audio": torch.ones(1, 4)}},
            request=request,
            is_finished=frame == 59,
        )
        if chunk:
            sizes.append(len(chunk.codes.audio) // 4)
            sent["a"] += 1
    assert sizes == expected
