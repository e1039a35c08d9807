"""The process that owns a device, and does what vLLM's scheduler says."""

import time
from typing import Any

import torch
from vllm import distributed
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from torch_tpu import tpu
from torchtpu._serving import steps
from torchtpu_vllm import _weights
from torchtpu_vllm._generation import Generation
from torchtpu_vllm._pooling import Pooling
from torchtpu_vllm._requests import Requests
from torchtpu_vllm._runner import Runner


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

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        self.model_runner = runner = Runner(self.vllm_config)
        pools = self.model_config.runner_type == "pooling"
        self._work: Generation | Pooling = Pooling(runner) if pools else Generation(runner)

    def get_model(self) -> Any:
        return self.model_runner.model

    def get_supported_tasks(self) -> tuple[str, ...]:
        return self._work.tasks

    def get_kv_cache_spec(self) -> dict[str, Any]:
        specifications = (runner.cache_specifications() for runner in self._work.runners)
        return {name: one for each in specifications for name, one in each.items()}

    def create_caches(self, pages: int) -> None:
        self._work.create_caches(pages)
        tpu.synchronize()

    @torch.no_grad()
    def determine_available_memory(self) -> int:
        """What the largest step leaves of the share that the user gave."""
        if given := self.cache_config.kv_cache_memory_bytes:
            return int(given)
        if tpu.get_device_properties().platform == "cpu":
            return steps.CACHE_BYTES_ON_A_CPU
        self.create_caches(1)
        tpu.reset_peak_memory_stats()
        self.model_runner.media.rehearse()
        self._work.rehearse_largest()
        return steps.bytes_for_cache(self.cache_config.gpu_memory_utilization)

    def update_max_model_len(self, length: int) -> None:
        self.model_config.max_model_len = length

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        self.cache_config.num_gpu_blocks = kv_cache_config.num_blocks
        self.create_caches(kv_cache_config.num_blocks)

    @torch.no_grad()
    def compile_or_warm_up_model(self) -> Any:
        start = time.monotonic()
        if not self.model_config.enforce_eager:
            self.model_runner.media.rehearse()
            self._work.compile_all()
        return CompilationTimes(time.monotonic() - start, 0.0)

    @torch.no_grad()
    def execute_model(self, scheduler_output: Any) -> Any:
        """Starts the device. vLLM works out its grammars meanwhile, and then asks for the tokens.
        A pooling model answers at once."""
        if scheduler_output.kv_cache_block_copies:
            raise NotImplementedError('The "tpu" device does not copy pages of the KV cache.')
        turns = self._requests.follow(scheduler_output)
        self.model_runner.media.follow(scheduler_output, self._requests)
        if isinstance(self._work, Pooling):
            self._work.follow(scheduler_output)
            return self._work.run(turns) if turns else EMPTY_MODEL_RUNNER_OUTPUT
        if turns:
            return self._work.start(turns)
        self._work.settle()
        return EMPTY_MODEL_RUNNER_OUTPUT

    @torch.no_grad()
    def sample_tokens(self, grammar_output: Any) -> Any:
        assert isinstance(self._work, Generation)
        return self._work.finish(grammar_output)

    def take_draft_token_ids(self) -> Any:
        assert isinstance(self._work, Generation)
        return self._work.take_guesses()

    @torch.no_grad()
    def reload_weights(
        self,
        weights_iterator: _weights.Weights | None = None,
        weights_path: str | None = None,
        is_checkpoint_format: bool = True,
    ) -> None:
        """For `collective_rpc`, with the arguments of vLLM's own workers."""
        if weights_iterator is None:
            _weights.load(self.model_runner, _weights.read(self.model_runner, weights_path))
        else:
            (_weights.load if is_checkpoint_format else _weights.copy)(
                self.model_runner, weights_iterator
            )
        self.reset_encoder_cache()

    def _adapters(self) -> Any:
        if not self.model_runner.adapters:
            raise ValueError("LoRA adapters need --enable-lora.")
        return self.model_runner.adapters

    def add_lora(self, lora_request: Any) -> Any:
        return self._adapters().add_adapter(lora_request)

    def remove_lora(self, lora_id: int) -> Any:
        return self._adapters().remove_adapter(lora_id)

    def pin_lora(self, lora_id: int) -> Any:
        return self._adapters().pin_adapter(lora_id)

    def list_loras(self) -> Any:
        return self._adapters().list_adapters()

    def reset_encoder_cache(self) -> None:
        self.model_runner.media.encoded.clear()

    def device_statistics(self) -> dict[str, Any]:
        """For `collective_rpc`."""
        return steps.statistics()
