"""Predicts the later codes of each Qwen3-TTS frame with a key-value cache, and with each request's own noise.

The engine runs all 17 positions again for each of a frame's 15 codes, which is most of the GPU's work in a large batch.
Its CUDA graph also draws from one generator for all requests, so that a seed does not repeat.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.compilation.cuda_graph import CUDAGraphWrapper
from vllm_omni.model_executor.models.qwen3_tts.qwen3_tts_talker import Qwen3TTSTalkerForConditionalGeneration

from omni_sm_serve.logs import log
from omni_sm_serve.plugins.models.qwen3_tts.verify import check_close

Compile = Callable[[Callable[..., Any]], Callable[..., Any]]
_EPSILON = 1e-10


def use_our_predictor(set_up: Callable[..., None], runner: Any) -> None:
    """Gives a runner's talker the `CachedPredictor`, if the talker runs as a CUDA graph."""
    set_up(runner)
    talker, graphs = runner.get_model(), getattr(runner, "talker_mtp", None)
    if not isinstance(talker, Qwen3TTSTalkerForConditionalGeneration) or not isinstance(graphs, CUDAGraphWrapper):
        return
    try:
        compiled = functools.partial(torch.compile, options={"epilogue_fusion": False})
        predictor = CachedPredictor(talker.code_predictor, len(runner.text_step.gpu), compiled)
    except Exception as error:
        log.warning("The engine's own code predictor is used, so seeds do not repeat. Ours failed: %r", error)
        return

    class DrawingNoise(CUDAGraphWrapper):  # type: ignore[misc]
        def __call__(
            self, ids: Tensor, *more: Tensor, generator: Any = None, generators: Any = None, **options: Any
        ) -> Any:
            predictor.draw_noise(len(ids), generators or [generator])
            return super().__call__(ids, *more, **options)

    talker.code_predictor.forward = predictor.predict
    talker.talker_mtp_accepts_per_row_generators = True
    runner.talker_mtp = DrawingNoise(talker.talker_mtp, runner.vllm_config, runtime_mode=graphs.runtime_mode)
    log.info("The code predictor computes each position once.")


class CachedPredictor:
    """Runs the layers of the engine's own predictor one position at a time. It raises unless both agree."""

    def __init__(self, predictor: Any, most_rows: int, compiled: Compile) -> None:
        self._predictor, self._model = predictor, predictor.model
        self._weight = weight = predictor.lm_head[0].weight
        if weight.dtype == torch.float16:
            raise ValueError("attention overflows in float16")
        self._positions = torch.arange(predictor.num_code_groups, device=weight.device)
        self._noise = weight.new_ones(most_rows, len(predictor.lm_head), len(weight), dtype=torch.float32)
        self._layers, self._sample = compiled(self._run_layers), compiled(_sample)
        for rows in (2, 3, 1):  # the second size makes the compiler treat the batch as variable
            self._verify(rows)

    def draw_noise(self, rows: int, generators: Sequence[torch.Generator | None]) -> None:
        """Draws the next frame's random numbers. It runs outside the CUDA graph, which reads them."""
        self._noise[:rows].uniform_(_EPSILON, 1)
        for row, generator in enumerate(generators):
            if generator is not None:
                self._noise[row].uniform_(_EPSILON, 1, generator=generator)

    @torch.inference_mode()  # type: ignore[untyped-decorator]
    def predict(
        self,
        layer0_code: Tensor,
        layer0_embed: Tensor,
        last_talker_hidden: Tensor,
        do_sample: bool,
        temperature: float,
        top_k: int,
        **_: object,
    ) -> Tensor:
        """Returns all codes of each row's frame, given the first. It takes the arguments of the engine's `forward`."""
        rows, project = len(layer0_code), self._predictor.small_to_mtp_projection
        past, codes = self._new_past(rows), [layer0_code.reshape(rows)]
        self._step(project(last_talker_hidden.reshape(rows, -1)), past, 0)
        for group, head in enumerate(self._predictor.lm_head):
            embedded = self._model.codec_embedding[group - 1](codes[-1]) if group else layer0_embed.reshape(rows, -1)
            logits = head(self._step(project(embedded), past, group + 1))
            if do_sample and temperature > 0:
                codes.append(self._sample(logits, self._noise[:rows, group], temperature, top_k))
            else:
                codes.append(logits.argmax(dim=-1))
        return torch.stack(codes, dim=1)

    def _new_past(self, rows: int) -> Tensor:
        """Returns room for keys and values, with the shape (rows, two for each layer, heads, positions, head size)."""
        attention = self._model.layers[0].self_attn
        shape = (2 * len(self._model.layers), attention.num_kv_heads, len(self._positions), attention.head_dim)
        return self._weight.new_zeros(rows, *shape)

    def _step(self, hidden: Tensor, past: Tensor, position: int) -> Tensor:
        hidden, past[:, :, :, position] = self._layers(hidden, past, self._positions[position : position + 1].clone())
        return hidden

    def _run_layers(self, hidden: Tensor, past: Tensor, position: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the output for one position, and its keys and values. It changes no input, so it compiles well."""
        cos, sin = self._model.rotary_emb(hidden, position[None])
        is_now, is_later = (self._positions == position)[:, None], self._positions > position
        new = []
        for number, layer in enumerate(self._model.layers):
            attention = layer.self_attn
            heads = attention.qkv_proj(layer.input_layernorm(hidden)).unflatten(1, (-1, attention.head_dim))
            queries, key, value = heads.split([attention.num_heads, attention.num_kv_heads, attention.num_kv_heads], 1)
            queries, key = _rotated(attention.q_norm(queries), cos, sin), _rotated(attention.k_norm(key), cos, sin)
            new += [key, value]
            keys = torch.where(is_now, key[:, :, None], past[:, 2 * number]).float()
            values = torch.where(is_now, value[:, :, None], past[:, 2 * number + 1]).float()
            # With so few positions, products and sums fuse into fewer kernels than matrix products would need.
            grouped = queries.unflatten(1, (attention.num_kv_heads, -1)).float() * attention.scaling
            scores = (grouped[:, :, :, None] * keys[:, :, None]).sum(-1).masked_fill(is_later, -torch.inf)
            attended = (scores.softmax(-1)[..., None] * values[:, :, None]).sum(-2)
            hidden = hidden + attention.o_proj(attended.flatten(1).to(hidden.dtype))
            hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
        return self._model.norm(hidden), torch.stack(new, dim=1)

    @torch.inference_mode()  # type: ignore[untyped-decorator]
    def _verify(self, rows: int) -> None:
        shape = (rows, len(self._positions), self._weight.shape[1])
        inputs = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(self._weight)
        past = self._new_past(rows)
        made = [self._step(inputs[:, position].contiguous(), past, position) for position in range(shape[1])]
        check_close(torch.stack(made, dim=1), self._model(inputs, self._positions.expand(rows, -1)))


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = heads.chunk(2, dim=-1)
    return heads * cos + torch.cat([-second, first], dim=-1) * sin


def _sample(logits: Tensor, uniform: Tensor, temperature: float, top_k: int) -> Tensor:
    """Draws one of the `top_k` likeliest codes for each row, by the Gumbel-max trick as the engine does."""
    scores = logits.float() / temperature - torch.log(-torch.log(uniform))
    if top_k > 0:
        least = logits.topk(top_k, sorted=False).values.amin(dim=-1, keepdim=True)
        scores = scores.masked_fill(logits < least, -torch.inf)
    return scores.argmax(dim=-1)
