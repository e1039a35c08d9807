"""One of vLLM's models, with its KV cache and the programs of its steps."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.model_loader import get_model
from vllm.v1.kv_cache_interface import FullAttentionSpec

from torchtpu._serving import steps
from torchtpu._serving.attention import Cache
from torchtpu._serving.batches import Batch, Limits, Piece
from torchtpu_vllm import _layers
from torchtpu_vllm._adapters import Adapters
from torchtpu_vllm._media import Media
from torchtpu_vllm._platform import CACHE_DTYPES
from torchtpu_vllm._requests import Turn


class Runner:
    """RL trainers reach for a worker's `model_runner.model`."""

    def __init__(self, config: Any, prefix: str = "") -> None:
        self.config = config
        _layers.register(config)
        with set_current_vllm_config(config):
            self.model = get_model(vllm_config=config, prefix=prefix)
            is_adapted = config.lora_config and not prefix  # a draft model has a prefix
            self.adapters = Adapters(config, self.model) if is_adapted else None
        self._cached_layers = [
            layer
            for layer in self.model.modules()
            if isinstance(layer, Attention) and layer.attn_type == "decoder"
        ]
        self.media = Media(config, self.model)
        self._has_token_types = "token_type_ids" in inspect.signature(self.model.forward).parameters

    def _cache_dtype_of(self, layer: Any) -> torch.dtype:
        return CACHE_DTYPES[layer.kv_cache_dtype] or self.config.model_config.dtype

    def cache_specifications(self) -> dict[str, Any]:
        """A sliding window is only a mask, so all layers share one table of pages."""
        return {
            layer.layer_name: FullAttentionSpec(
                block_size=self.config.cache_config.block_size,
                num_kv_heads=layer.num_kv_heads,
                head_size=layer.head_size,
                dtype=self._cache_dtype_of(layer),
            )
            for layer in self._cached_layers
        }

    def create_caches(self, pages: int, tokens: int, drafts: int = 0) -> None:
        """For steps of up to so many tokens, and so many guesses for each request."""
        config, page = self.config, self.config.cache_config.block_size
        limits = Limits(
            tokens,
            config.scheduler_config.max_num_seqs,
            config.model_config.max_model_len,
            page,
            drafts,
            self.media.extras + ("token_types",) * self._has_token_types,
        )
        for layer in self._cached_layers:
            sizes = pages, page, layer.num_kv_heads, layer.head_size
            layer.kv_cache = Cache.create(*sizes, self._cache_dtype_of(layer))
        state = [*(layer.kv_cache for layer in self._cached_layers), self.media.state]
        self.stepper = steps.Stepper(limits, self._run_layers, self._run_head, self.model, state)

    def states_of(self, turns: Sequence[Turn], earlier: Tensor | None = None) -> steps.States:
        pieces = map(self._piece_of, turns, self.media.place(turns))
        if self.adapters:
            slots = self.adapters.slots_of([turn.request.given.lora_request for turn in turns])
            pieces = map(lambda piece, slot: piece._replace(adapter=slot), pieces, slots)
        return self.stepper.states_of(list(pieces), earlier)

    def _piece_of(self, turn: Turn, extras: dict[str, Any]) -> Piece:
        others = getattr(turn.request.given.pooling_params, "extra_kwargs", None) or {}
        second_text = others.get("compressed_token_type_ids")  # where it starts
        if self._has_token_types and second_text is not None:
            extras["token_types"] = [at >= second_text for at in range(turn.start, turn.stop)]
        return turn.piece()._replace(extras=extras)

    def _run_layers(self, batch: Batch) -> Any:
        with set_forward_context(batch, self.config):
            inputs = self.media.inputs_of(batch)
            if self._has_token_types:
                inputs["token_type_ids"] = batch.extras["token_types"]
            return self.model(**inputs)

    def _run_head(self, states: torch.Tensor) -> Any:
        return self.model.compute_logits(states)
