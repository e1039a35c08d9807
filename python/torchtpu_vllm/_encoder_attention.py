"""Attention in which each token sees its whole text, as in BERT. There is no cache."""

from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backend import AttentionImpl, AttentionMetadataBuilder

from torchtpu._serving.batches import Batch
from torchtpu_vllm import _attention


class Layer(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        *_kind: Any,
        **others: Any,
    ) -> None:
        others |= {"ALiBi": alibi_slopes, "capped scores": logits_soft_cap}
        if refused := [name for name, value in others.items() if value is not None]:
            raise NotImplementedError(f'An encoder on "tpu" does not support {", ".join(refused)}.')
        self.num_heads, self.head_size, self.num_kv_heads = num_heads, head_size, num_kv_heads
        self.scale, self.kv_cache_dtype, self._window = scale, kv_cache_dtype, sliding_window

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Any,
        attn_metadata: Batch,
        output: Tensor,
        **_scales: None,
    ) -> Tensor:
        rows = torch.arange(len(query), dtype=torch.int32, device=query.device)
        texts = (rows[:, None] >= attn_metadata.bounds).sum(1)
        is_seen = texts[:, None] == texts
        if self._window:
            is_seen &= (rows[:, None] - rows).abs() < self._window
        query, key, value = (each.transpose(0, 1)[None] for each in (query, key, value))
        mixed = torch.nn.functional.scaled_dot_product_attention(
            query,
            key,
            value,
            attn_mask=is_seen,
            scale=self.scale,
            enable_gqa=self.num_heads != self.num_kv_heads,
        )
        return output.copy_(mixed[0].transpose(0, 1))


class Backend(_attention.Backend):
    @staticmethod
    def get_impl_cls() -> Any:
        return Layer

    @staticmethod
    def get_builder_cls() -> Any:
        """vLLM derives a class from this one, which the worker never uses."""
        return AttentionMetadataBuilder
