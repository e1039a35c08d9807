"""Runs SGLang's model on the device, with paged attention. A page is one token, as in its radix
cache."""

import dataclasses
from typing import Any

import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_executor.model_runner import ModelRunnerOutput
from sglang.srt.runtime_context import get_schedule
from torch import Tensor

from torchtpu._serving import attention, steps
from torchtpu._serving.batches import Batch, Limits, Piece
from torchtpu_sglang import _adapters, _choosing, _prompts


class Pool(MHATokenToKVPool):
    def _create_buffers(self) -> None:
        self.caches = [
            attention.Cache.create(self.size + 1, 1, self.head_num, self.head_dim, self.dtype)
            for _ in range(self.layer_num)
        ]
        # SGLang only asks their sizes.
        halves = (cache.pages.chunk(2, -1) for cache in self.caches)
        self.k_buffer, self.v_buffer = map(list, zip(*halves, strict=True))


@dataclasses.dataclass
class _Attention:
    batch: Batch
    token_to_kv_pool: Pool  # some models ask for it by this name

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        layer: Any,
        *_others: object,
        **options: object,
    ) -> Tensor:
        refused = [name for name, given in options.items() if given is not None]
        if refused or layer.is_cross_attention or layer.attn_type.value != "decoder":
            raise NotImplementedError(
                f'Paged attention on "tpu" is plain and causal, unlike {layer} {refused}.'
            )
        window = layer.sliding_window_size + 1 if layer.sliding_window_size > 0 else None
        scoring = attention.Scoring(layer.scaling, window, layer.logit_cap or None)
        query = query.view(len(query), -1, layer.head_dim)
        cache = self.token_to_kv_pool.caches[layer.layer_id]
        return attention.attend(query, key, value, cache, self.batch, scoring).flatten(1)


def _refuse_features(runner: Any) -> None:
    given = runner.server_args
    features = {
        "overlapped loading of LoRA adapters": given.enable_lora_overlap_loading,
        "speculative decoding": given.speculative_algorithm,
        "a KV cache of another dtype": given.kv_cache_dtype != "auto",
        "pipeline parallelism": runner.ps.pp_size > 1,
        "embedding models": not runner.is_generation,
        "multimodal models": runner.is_multimodal,
        "a hierarchical cache": given.enable_hierarchical_cache,
        "prefill without chunks": get_schedule().chunked_prefill_size <= 0,
    }
    if refused := [name for name, is_asked in features.items() if is_asked]:
        raise ValueError(f'SGLang on the "tpu" device does not support {", ".join(refused)}.')


class Model:
    def __init__(self, runner: Any) -> None:
        _refuse_features(runner)
        self._runner, self._slots = runner, runner.req_to_token_pool.req_to_token.numpy()
        # The model's last act is to call this, which would choose the rows on the device.
        runner.model.logits_processor.forward = self._stop_before_the_head
        self._adapters = runner.lora_manager and runner.lora_manager.lora_backend
        if self._adapters:
            _adapters.create_pairs(runner.lora_manager)
        requests = runner.max_running_requests
        tokens = max(get_schedule().chunked_prefill_size, requests)
        limits = Limits(tokens, requests, self._slots.shape[1], page=1)
        self._stepper = steps.Stepper(
            limits, self._run_layers, self._run_head, runner.model, runner.token_to_kv_pool.caches
        )
        with torch.no_grad():
            self._stepper.compile_all(_choosing.rehearse, _choosing.LIKELIEST)

    def _stop_before_the_head(
        self, _ids: Tensor, states: Tensor, head: Any, *_others: object
    ) -> Tensor:
        self._head = head
        return states

    def _run_layers(self, batch: Batch) -> Any:
        count, unused = (
            len(batch.tokens),
            dict.fromkeys(("req_pool_indices", "seq_lens", "out_cache_loc")),
        )
        described = ForwardBatch(
            ForwardMode.DECODE,
            batch_size=count,
            input_ids=batch.tokens,
            seq_lens_sum=count,
            **unused,
        )
        if self._adapters:
            self._adapters.slots_of_tokens = batch.adapters
        with forward_context(
            ForwardContext(attn_backend=_Attention(batch, self._runner.token_to_kv_pool))
        ):
            return self._runner.model.forward(batch.tokens, batch.positions, described)

    def _run_head(self, states: Tensor) -> Tensor:
        processor = self._runner.model.logits_processor
        logits: Tensor = self._runner.tp_group.all_gather(
            processor._compute_lm_head(states, self._head)
        )
        logits = logits[:, : processor.vocab_size].float() * (processor.logit_scale or 1)
        cap = processor.final_logit_softcapping
        return cap * torch.tanh(logits / cap) if cap else logits

    @torch.no_grad()
    def step(self, batch: Any) -> Any:
        """Takes a ForwardBatch. The logits stay on the device, with their padding."""
        counts = (
            batch.extend_seq_lens_cpu if batch.forward_mode.is_extend() else [1] * batch.batch_size
        )
        requests = zip(
            batch.input_ids.split(counts),
            batch.seq_lens.tolist(),
            batch.req_pool_indices.tolist(),
            self._adapters.slots_of_requests if self._adapters else [0] * batch.batch_size,
            strict=True,
        )
        pieces = [
            Piece(ids.tolist(), length - len(ids), self._slots[row], adapter)
            for ids, length, row, adapter in requests
        ]
        states = self._stepper.states_of(pieces)
        output = LogitsProcessorOutput(self._stepper.head_of(states.wanted, len(pieces)))
        if batch.return_logprob and batch.forward_mode.is_extend():
            _prompts.add_scores(output, self._stepper, states, batch)
        return ModelRunnerOutput(logits_output=output, can_run_graph=False)
