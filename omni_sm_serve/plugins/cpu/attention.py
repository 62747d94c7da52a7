"""Implements paged causal attention in plain PyTorch, one request at a time."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionMetadataBuilder, AttentionType


def map_slots(_: object, table: Any, num_reqs: int, query_start_loc: Tensor, positions: Tensor) -> None:
    """Writes into the block table's `slot_mapping` the row of the key-value cache for each scheduled token."""
    request = torch.repeat_interleave(query_start_loc[: num_reqs + 1].diff().long())
    at, size = positions[: len(request)], table.block_size
    table.slot_mapping.gpu[: len(request)] = table.block_table.gpu[request, at // size] * size + at % size


class PagedBackend(AttentionBackend):  # type: ignore[misc]
    supported_dtypes = (torch.bfloat16, torch.float16, torch.float32)

    get_name = staticmethod(lambda: "CPU_ATTN")  # must be a name in vLLM's list of backends
    get_impl_cls = staticmethod(lambda: PagedAttention)
    get_builder_cls = staticmethod(lambda: PassThroughBuilder)

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int, block_size: int, num_kv_heads: int, head_size: int, cache_dtype_str: str = "auto"
    ) -> tuple[int, ...]:
        """Returns the layout that vLLM 0.30 assumes without calling this. A row is a key, then its value."""
        return num_blocks, num_kv_heads, block_size, 2 * head_size


class PassThroughBuilder(AttentionMetadataBuilder):  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:  # abstract in the base class
        super().__init__(*args, **kwargs)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Any:
        return common_attn_metadata


class PagedAttention(AttentionImpl):  # type: ignore[misc]
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
    ) -> None:
        if alibi_slopes or sliding_window or logits_soft_cap or attn_type != AttentionType.DECODER:
            raise NotImplementedError("Only plain causal attention runs under OMNI_SM_CPU.")
        self.num_heads, self.head_size, self.scale = num_heads, head_size, scale

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Any,
        output: Tensor,
        **scales: Any,
    ) -> Tensor:
        batch = attn_metadata
        if batch is None:  # a dummy run
            return output.zero_()
        count = batch.num_actual_tokens
        kv_cache, slots = kv_cache.transpose(1, 2), batch.slot_mapping[:count]
        size = kv_cache.shape[1]
        kv_cache[slots // size, slots % size] = torch.cat([key[:count], value[:count]], dim=-1)
        spans = pairwise(batch.query_start_loc.tolist())
        for (start, end), length, blocks in zip(spans, batch.seq_lens.tolist(), batch.block_table_tensor, strict=False):
            output[start:end] = self._attend(query[start:end], kv_cache, blocks, length)
        return output

    def _attend(self, query: Tensor, kv_cache: Tensor, blocks: Tensor, length: int) -> Tensor:
        """Computes attention for one request of `length` tokens, of which `query` holds the last ones."""
        used = blocks[: -(-length // kv_cache.shape[1])]
        keys, values = kv_cache[used].flatten(0, 1)[:length].transpose(0, 1).chunk(2, dim=-1)
        visible = torch.ones(len(query), length, dtype=torch.bool).tril(length - len(query))
        attended = torch.nn.functional.scaled_dot_product_attention(
            query.transpose(0, 1), keys, values, visible, scale=self.scale, enable_gqa=True
        )
        return attended.transpose(0, 1)
