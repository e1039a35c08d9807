"""The process that owns a device, and does what vLLM's scheduler says."""

import time
from typing import Any

import numpy
import torch
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader import get_model
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.kv_cache_interface import FullAttentionSpec
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from torch_tpu import tpu
from torchtpu._serving import steps
from torchtpu._serving.attention import Cache
from torchtpu._serving.batches import Batch, Limits
from torchtpu._serving.sampling import Settings
from torchtpu_vllm import _choosing
from torchtpu_vllm._requests import Request, Requests


class Worker(WorkerBase):
    def init_device(self) -> None:
        parallel = self.parallel_config
        compiles_at_start = not self.model_config.enforce_eager
        steps.prepare_worker(self.local_rank, parallel.local_world_size, compiles_at_start)
        distributed.set_custom_all_reduce(False)
        distributed.init_distributed_environment(
            parallel.world_size,
            self.rank,
            self.distributed_init_method,
            self.local_rank,
            "tpu_dist",
        )
        distributed.ensure_model_parallel_initialized(parallel.tensor_parallel_size, 1)
        set_random_seed(self.model_config.seed)
        self.device = torch.device("tpu", tpu.current_device())
        self._requests = Requests(self.model_config.seed)
        most = self.model_config.max_logprobs
        self._logprobs = self.vocab_size if most < 0 else min(most, self.vocab_size)

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        with set_current_vllm_config(self.vllm_config):
            self._model = get_model(vllm_config=self.vllm_config)
        self._layers = self.compilation_config.static_forward_context

    def get_model(self) -> Any:
        return self._model

    def get_supported_tasks(self) -> tuple[str, ...]:
        return ("generate",)

    def get_kv_cache_spec(self) -> dict[str, Any]:
        """A sliding window is only a mask, so all layers share one table of pages."""
        return {
            name: FullAttentionSpec(
                block_size=self.cache_config.block_size,
                num_kv_heads=layer.num_kv_heads,
                head_size=layer.head_size,
                dtype=self.model_config.dtype,
            )
            for name, layer in self._layers.items()
        }

    def _run_layers(self, batch: Batch) -> Any:
        with set_forward_context(batch, self.vllm_config):
            return self._model(input_ids=batch.tokens, positions=batch.positions)

    def _create_caches(self, pages: int) -> None:
        scheduler, page = self.scheduler_config, self.cache_config.block_size
        limits = Limits(
            scheduler.max_num_batched_tokens,
            scheduler.max_num_seqs,
            self.model_config.max_model_len,
            page,
        )
        for layer in self._layers.values():
            sizes = pages, page, layer.num_kv_heads, layer.head_size
            layer.kv_cache = Cache.create(*sizes, self.model_config.dtype)
        caches = [layer.kv_cache for layer in self._layers.values()]
        head = self._model.compute_logits
        self.stepper = steps.Stepper(limits, self._run_layers, head, self._model, caches)
        tpu.synchronize()

    @torch.no_grad()
    def determine_available_memory(self) -> int:
        """What the largest step leaves of the share that the user gave."""
        if given := self.cache_config.kv_cache_memory_bytes:
            return int(given)
        if tpu.get_device_properties().platform == "cpu":
            return steps.CACHE_BYTES_ON_A_CPU
        self._create_caches(1)
        tpu.reset_peak_memory_stats()
        limits = self.stepper.limits
        _choosing.rehearse(self.stepper.rehearse(limits.tokens, limits.requests), self._logprobs)
        return steps.bytes_for_cache(self.cache_config.gpu_memory_utilization)

    def update_max_model_len(self, length: int) -> None:
        self.model_config.max_model_len = length

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        self.cache_config.num_gpu_blocks = kv_cache_config.num_blocks
        self._create_caches(kv_cache_config.num_blocks)

    @torch.no_grad()
    def compile_or_warm_up_model(self) -> Any:
        start = time.monotonic()
        if not self.model_config.enforce_eager:
            self.stepper.compile_all(lambda logits: _choosing.rehearse(logits, self._logprobs))
        return CompilationTimes(time.monotonic() - start, 0.0)

    @torch.no_grad()
    def execute_model(self, scheduler_output: Any) -> Any:
        """Starts the device. vLLM works out its grammars meanwhile, and then asks for the
        tokens."""
        self._requests.follow(scheduler_output)
        if scheduler_output.kv_cache_block_copies:
            raise NotImplementedError('The "tpu" device does not copy pages of the KV cache.')
        self._counts: dict[str, int] = scheduler_output.num_scheduled_tokens
        if not self._counts:
            return EMPTY_MODEL_RUNNER_OUTPUT
        pieces = [self._requests[name].piece(count) for name, count in self._counts.items()]
        self._logits = self.stepper.logits_of(pieces)
        return None

    @torch.no_grad()
    def sample_tokens(self, grammar_output: Any) -> Any:
        names = list(self._counts)
        requests = [self._requests[name] for name in names]
        # In the middle of a prompt there is nothing to choose, and a seed must not advance.
        is_due = [
            x.computed + n == len(x.tokens)
            for x, n in zip(requests, self._counts.values(), strict=True)
        ]
        settings = [
            x.draw() if due else Settings() for x, due in zip(requests, is_due, strict=True)
        ]
        describes = any(x.parameters.logprobs is not None for x in requests)
        tokens, logprobs = _choosing.choose(
            self._logits,
            settings,
            self._adjustments(names, requests, grammar_output),
            self._logprobs if describes else None,
        )
        chosen = [[token] * due for token, due in zip(tokens, is_due, strict=False)]
        for request, new in zip(requests, chosen, strict=True):
            request.tokens += new
        return ModelRunnerOutput(
            names, {name: row for row, name in enumerate(names)}, chosen, logprobs
        )

    def _adjustments(
        self, names: list[str], requests: list[Request], grammars: Any
    ) -> _choosing.Adjustments | None:
        rows = [row for row, request in enumerate(requests) if request.needs_adjusting()]
        if not rows and grammars is None:
            return None
        factors, offsets = _choosing.no_adjustments(self._logits)
        for row in rows:
            requests[row].adjust(factors[row], offsets[row])
        if grammars is not None:
            for name, words in zip(
                grammars.structured_output_request_ids, grammars.grammar_bitmask, strict=True
            ):
                bits = numpy.unpackbits(
                    words.view(numpy.uint8), count=offsets.shape[1], bitorder="little"
                )
                offsets[names.index(name), bits == 0] = -numpy.inf
        return factors, offsets

    def device_statistics(self) -> dict[str, Any]:
        """For `collective_rpc`."""
        return steps.statistics()

    def take_draft_token_ids(self) -> None:
        """Nothing is drafted."""

    def reset_encoder_cache(self) -> None:
        """Nothing is encoded."""
