"""LoRA adapters, behind SGLang's interfaces. Its pool reads them, shards them and gives them slots,
all on the host, and a slot that it fills is then uploaded."""

import itertools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from sglang.srt.lora.backend.base_backend import BaseLoRABackend
from sglang.srt.lora.utils import LoRAType, get_target_module_name
from torch import Tensor

from torchtpu._serving import adapters


class Backend(BaseLoRABackend):
    """The layers name their matrices by the pool's stacks."""

    def __init__(self, max_loras_per_batch: int, device: torch.device, **_others: object) -> None:
        super().__init__(max_loras_per_batch, device)
        self.pairs: dict[Tensor, list[adapters.Pair]] = {}  # by the stack of A, and by that of B
        self.batch_info = types.SimpleNamespace()  # the layers do nothing without one
        self.slots_of_requests: list[int] = []
        self.slots_of_tokens = torch.empty(0)

    def validate_lora_targets(self, base_model: Any, target_modules: set[str]) -> None:
        refused = target_modules & {"embed_tokens", "lm_head"}
        has_experts = any(name.endswith(".experts") for name, _ in base_model.named_modules())
        if has_experts and target_modules & {"gate_up_proj", "down_proj"}:
            refused.add("experts")
        if refused:
            raise ValueError(
                f'LoRA on the "tpu" device adapts only linear layers, and not '
                f"{', '.join(sorted(refused))}. Name the others in --lora-target-modules."
            )

    def reset_batch_state(self) -> None:
        """A step brings its own slots."""

    def prepare_lora_batch(
        self, weight_indices: list[int], lora_ranks: list[int], **_others: object
    ) -> None:
        self.slots_of_requests = [slot + 1 if lora_ranks[slot] else 0 for slot in weight_indices]

    def run_lora_a_sgemm(self, x: Tensor, weights: Tensor) -> Tensor:
        (pair,) = self.pairs[weights]
        return pair.shrink(x, self.slots_of_tokens)

    def run_lora_b_sgemm(
        self, x: Tensor, weights: Tensor, base_output: Tensor, **_offsets: object
    ) -> Tensor:
        (pair,) = self.pairs[weights]
        return base_output + pair.expand(x)

    def run_qkv_lora(
        self, x: Tensor, qkv_lora_a: Tensor, base_output: Tensor, **_others: object
    ) -> Tensor:
        return adapters.added(base_output, x, self.pairs[qkv_lora_a], self.slots_of_tokens)

    def run_gate_up_lora(
        self, x: Tensor, gate_up_lora_a: Tensor, base_output: Tensor, **_others: object
    ) -> Tensor:
        return adapters.added(base_output, x, self.pairs[gate_up_lora_a], self.slots_of_tokens)


def backend_class(_original: object, _name: str) -> type:
    return Backend


def keep_pool_on_the_host(original: Callable[..., None], pool: Any, model: Any) -> None:
    original(pool, model)
    for stacks in (*pool.A_buffer.values(), *pool.B_buffer.values()):
        stacks[:] = [torch.zeros(x.shape, dtype=x.dtype) for x in stacks]


def _layers_of(manager: Any) -> Iterator[tuple[Any, Tensor, Tensor]]:
    pool = manager.memory_pool
    for number, layers in enumerate(manager.lora_modules):
        for name, layer in layers.items():
            target = get_target_module_name(name, pool.target_modules)
            down, up = (
                pool.get_tensor(target, number, x) for x in (LoRAType.LORA_A, LoRAType.LORA_B)
            )
            yield layer, down, up


def create_pairs(manager: Any) -> None:
    for layer, down, up in _layers_of(manager):
        slots, outputs, rank = up.shape
        widths = layer.output_offset_cpu.diff().tolist() if down.size(1) > rank else [outputs]
        pairs = [adapters.Pair(slots, rank, down.size(2), x, down.dtype) for x in widths]
        manager.lora_backend.pairs |= {down: pairs, up: pairs}
        layer.device_stacks = adapters.tensors_of(pairs)
    upload(None, manager, {0})  # compiles that


def upload(_original: object, manager: Any, slots: set[int]) -> None:
    def matrices(slot: int) -> Iterator[tuple[adapters.Pair, Tensor, Tensor]]:
        adapter = manager.loras.get(manager.memory_pool.buffer_id_to_uid[slot])
        rank, scale = (adapter.config.r, adapter.scaling) if adapter else (0, 0)
        for _, down, up in _layers_of(manager):
            pairs = manager.lora_backend.pairs[down]
            ups = up[slot, :, :rank].split([pair.up.size(2) for pair in pairs])
            for part, pair, each in zip(itertools.count(), pairs, ups):
                yield pair, down[slot, part * rank :][:rank], each * scale

    if manager.lora_backend.pairs:  # the pool gives the base model a slot before they exist
        for slot in sorted(slots):
            adapters.fill(slot, matrices(slot))
