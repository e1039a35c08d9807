"""LoRA adapters, behind vLLM's interfaces. Its managers read them, shard them and give them slots,
all on the host, and a slot that they fill is then uploaded."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.lora.model_manager import LRUCacheLoRAModelManager
from vllm.lora.utils import is_in_target_modules
from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.models import supports_lora

from torchtpu._serving import adapters


class Products:
    """vLLM's "Punica wrapper", which each adapted layer calls."""

    def __init__(self, *_sizes: object, **_others: object) -> None:
        self.pairs: dict[Tensor, adapters.Pair] = {}  # by the layer's stack of A on the host

    def add_lora_linear(self, y: Tensor, x: Tensor, downs: Sequence[Tensor], *_: object) -> Tensor:
        slots = get_forward_context().attn_metadata.adapters
        return y.copy_(adapters.added(y, x, [self.pairs[down] for down in downs], slots))


class _Slots(LRUCacheLoRAModelManager):
    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        for layer in self.modules.values():
            for name in ("lora_a_stacked", "lora_b_stacked"):
                stacks = getattr(layer, name)
                setattr(layer, name, tuple(torch.zeros(x.shape, dtype=x.dtype) for x in stacks))
        for layer, down, up in self._stacks():
            slots, _, rank, inputs = down.shape
            layer.punica_wrapper.pairs[down] = pair = adapters.Pair(
                slots, rank, inputs, up.size(2), down.dtype
            )
            vars(layer).setdefault("device_stacks", []).extend([pair.down, pair.up])
        self._upload(0)  # compiles that

    def _stacks(self) -> Iterator[tuple[Any, Tensor, Tensor]]:
        for layer in self.modules.values():
            for down, up in zip(layer.lora_a_stacked, layer.lora_b_stacked, strict=True):
                yield layer, down, up

    def _upload(self, slot: int) -> None:
        adapters.fill(
            slot,
            (
                (layer.punica_wrapper.pairs[down], down[slot, 0], up[slot, 0])
                for layer, down, up in self._stacks()
            ),
        )

    def activate_adapter(self, lora_id: int) -> bool:
        is_new: bool = super().activate_adapter(lora_id)
        if is_new:
            self._upload(self.lora_index_to_id.index(lora_id))
        return is_new


class Adapters(LRUCacheWorkerLoRAManager):
    _manager_cls = _Slots

    def __init__(self, config: Any, model: Any) -> None:
        if not supports_lora(model):
            raise ValueError(f"{type(model).__name__} does not support LoRA.")
        super().__init__(config, torch.device("tpu"), model.embedding_modules)
        asked, fused = config.lora_config.target_modules, model.packed_modules_mapping
        linear = [
            name
            for name, layer in model.named_modules()
            if isinstance(layer, LinearBase) and is_in_target_modules(name, asked, fused)
        ]
        self.lora_config = dataclasses.replace(config.lora_config, target_modules=linear)
        self.create_lora_manager(model, config)

    def _load_adapter(self, lora_request: Any) -> Any:
        adapter = super()._load_adapter(lora_request)
        parts = {part for name in adapter.loras for part in name.split(".")}
        if refused := parts & {"experts", "embed_tokens", "lm_head", *self.embedding_modules}:
            raise ValueError(
                f'LoRA on the "tpu" device adapts only linear layers, and {lora_request.lora_name} '
                f"adapts {', '.join(sorted(refused))}."
            )
        return adapter

    def slots_of(self, requests: Sequence[Any]) -> list[int]:
        """Takes a LoRARequest or None for each request of a step, and loads what is missing."""
        self.set_active_adapters(requests, None)  # not as a set, which compares only their names
        held = self._adapter_manager.lora_index_to_id
        return [held.index(each.lora_int_id) + 1 if each else 0 for each in requests]
