"""Qwen3-TTS's code predictor with a cache, against the engine's own."""

from types import SimpleNamespace

import pytest
import torch

GROUPS, WIDTH = 6, 48
SAMPLED = {"do_sample": True, "temperature": 0.9, "top_k": 50}


@pytest.fixture
def engines_own():
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm_omni.model_executor.models.common import qwen3_code_predictor as own
    from vllm_omni.model_executor.models.qwen3_tts.configuration_qwen3_tts import Qwen3TTSTalkerCodePredictorConfig

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "head_dim": 16, "num_hidden_layers": 2, "vocab_size": 256}
    config = Qwen3TTSTalkerCodePredictorConfig(
        num_attention_heads=4, num_key_value_heads=2, num_code_groups=GROUPS, **sizes
    )
    with set_current_vllm_config(VllmConfig()):
        return own.CodePredictorWrapper(
            vllm_config=SimpleNamespace(scheduler_config=SimpleNamespace(max_num_seqs=4)),
            cp_config=config,
            wrapper_config=own.CodePredictorWrapperConfig(use_projection=True, sampling_mode="per_call"),
            talker_hidden_size=WIDTH,
        ).requires_grad_(False)


def cached(engines_own, compiled=lambda function: function):
    from omni_sm_serve.plugins.models.qwen3_tts.predictor import CachedPredictor

    return CachedPredictor(engines_own, 4, compiled)


def frame(rows):
    return torch.randint(256, (rows, 1)), torch.randn(rows, 1, WIDTH), torch.randn(rows, 1, WIDTH)


def seeded(seed):
    return torch.Generator().manual_seed(seed)


@pytest.mark.parametrize("settings", [SAMPLED | {"do_sample": False}, SAMPLED, SAMPLED | {"top_k": 0}])
def test_the_codes_are_the_engines_for_the_same_seeds(engines_own, settings):
    ours, inputs = cached(engines_own), frame(3)
    ours.draw_noise(3, [seeded(row) for row in range(3)])
    expected = engines_own(*inputs, **settings, generators=[seeded(row) for row in range(3)])
    assert torch.equal(ours.predict(*inputs, **settings), expected)


def test_a_seed_gives_the_same_codes_alone_and_among_others(engines_own):
    ours, inputs = cached(engines_own), frame(4)
    batches = []
    for _ in range(2):
        ours.draw_noise(4, [None, None, seeded(7)])
        batches.append(ours.predict(*inputs, **SAMPLED))
    ours.draw_noise(1, [seeded(7)])
    alone = ours.predict(*(part[2:3] for part in inputs), **SAMPLED)
    assert batches[0][2].tolist() == batches[1][2].tolist() == alone[0].tolist()
    assert batches[0][0].tolist() != batches[1][0].tolist()


def test_a_predictor_that_computes_something_else_is_refused(engines_own):
    engines_own.model.layers[1].register_forward_hook(lambda _, inputs, output: output.flip(-1))
    with pytest.raises(ValueError, match="differs from the model's"):
        cached(engines_own)
