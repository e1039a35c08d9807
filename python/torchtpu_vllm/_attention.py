"""Paged attention, behind vLLM's interface."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl

from torch_tpu import tpu
from torchtpu._serving import attention
from torchtpu._serving.batches import Batch


class Layer(AttentionImpl):
    types: ClassVar[tuple[str, ...]] = ("decoder",)
    caps_scores: ClassVar = True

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
        attn_type: str,
        kv_sharing_target_layer_name: str | None,
        **others: Any,
    ) -> None:
        others |= {"ALiBi": alibi_slopes, "a shared cache": kv_sharing_target_layer_name}
        others[f"the type {attn_type}"] = None if attn_type in self.types else attn_type
        others["capped scores"] = None if self.caps_scores else logits_soft_cap
        if refused := [name for name, value in others.items() if value is not None]:
            raise NotImplementedError(f'Attention on "tpu" does not support {", ".join(refused)}.')
        self.num_heads, self.head_size, self.num_kv_heads = num_heads, head_size, num_kv_heads
        self.scale, self.kv_cache_dtype = scale, kv_cache_dtype
        self.scoring = attention.Scoring(scale, sliding_window, logits_soft_cap)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: attention.Cache,
        attn_metadata: Batch,
        output: Tensor,
        **_scales: None,
    ) -> Tensor:
        scales = (layer._k_scale, layer._v_scale) if kv_cache.dtype.itemsize == 1 else None
        return output.copy_(
            attention.attend(query, key, value, kv_cache, attn_metadata, self.scoring, scales)
        )


class Backend(AttentionBackend):
    supported_dtypes: ClassVar = [torch.bfloat16, torch.float16, torch.float32]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        if tpu.platform() != "tpu":
            return default_block_size
        return attention.page_for_kernel(get_current_vllm_config().model_config.max_model_len)

    @staticmethod
    def get_impl_cls() -> type[Layer]:
        return Layer

    @staticmethod
    def get_builder_cls() -> None:
        """The worker lays out its own batches."""
