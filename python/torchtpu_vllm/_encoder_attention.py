"""Attention in which each token sees its whole text, as in BERT. There is no cache."""

from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backend import AttentionMetadataBuilder

from torchtpu._serving.batches import Batch
from torchtpu_vllm import _attention


class Layer(_attention.Layer):
    types = ("encoder", "encoder_only")
    caps_scores = False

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
        if self.scoring.window:
            is_seen &= (rows[:, None] - rows).abs() < self.scoring.window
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
