"""One step of a model, as two programs with few variants each: the layers, by the bucket of tokens,
and the head, by the bucket of requests."""

import os
import warnings
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

from torch import Tensor
from torch.nn import Module

from torch_tpu import tpu
from torch_tpu._internal.sync import synchronize as end_program
from torch_tpu._reports._recompiles import RecompileWarning
from torch_tpu._startup import _settings
from torchtpu._serving.attention import Cache
from torchtpu._serving.batches import Batch, Limits, Piece, bucket_of, buckets_up_to
from torchtpu._serving.replay import Replay, tensors_of

CACHE_BYTES_ON_A_CPU = 1 << 30  # there the device's memory is the machine's


def prepare_worker(local_rank: int, local_size: int, compiles_at_start: bool = True) -> None:
    """Before the device opens. Buckets take the place of bounds. What is compiled at the start is
    final, so that no request waits for a promotion."""
    os.environ |= {"LOCAL_RANK": str(local_rank), "LOCAL_WORLD_SIZE": str(local_size)}
    os.environ["TORCH_TPU_BOUNDS"] = "off"
    if compiles_at_start:
        disabled = (_settings.read("TORCH_TPU_DISABLE"), "promotions")
        os.environ["TORCH_TPU_DISABLE"] = ",".join(disabled)
    warnings.simplefilter("ignore", RecompileWarning)


def bytes_for_cache(share: float) -> int:
    """What the steps since the peak was reset leave of this share of the device's memory."""
    tpu.synchronize()
    free, total = tpu.mem_get_info()
    passing_bytes = tpu.max_memory_allocated() - tpu.memory_allocated()
    return int(total * share) - (total - free) - passing_bytes


def statistics() -> dict[str, Any]:
    return {**tpu.stats(), "bytes": tpu.memory_allocated()}


class Stepper:
    def __init__(
        self,
        limits: Limits,
        layers: Callable[[Batch], Tensor],  # gives a state for each token
        head: Callable[[Tensor], Tensor],  # gives logits for each state
        model: Module,
        caches: Iterable[Cache],
    ) -> None:
        self.limits, self._head = limits, head
        self._layers: Replay[Batch] = Replay(
            lambda batch: layers(batch)[batch.last_rows], chain(tensors_of(model), *caches)
        )

    def logits_of(self, pieces: list[Piece]) -> Tensor:
        """In float32, for each piece's last token. Further rows are padding."""
        return self._run_head(self._run_layers(pieces), len(pieces))

    def _run_layers(self, pieces: list[Piece]) -> Tensor:
        states = self._layers(self.limits.lay_out(pieces))
        end_program()
        return states

    def _run_head(self, states: Tensor, requests: int) -> Tensor:
        logits = self._head(states[: bucket_of(requests, len(states))]).float().contiguous()
        end_program()
        return logits

    def rehearse(self, tokens: int, requests: int) -> Tensor:
        """Runs a step of that size, whose requests lie in page 0."""
        counts = [
            min(self.limits.length, tokens - at) for at in range(0, tokens, self.limits.length)
        ]
        pieces = [Piece([0] * n, 0, [0] * n) for n in counts[: self.limits.requests]]
        return self._run_head(self._run_layers(pieces), requests)

    def compile_all(self, use_logits: Callable[[Tensor], object]) -> None:
        for tokens in buckets_up_to(self.limits.tokens):
            self.rehearse(tokens, 1)
        for requests in buckets_up_to(self.limits.requests):
            use_logits(self.rehearse(1, requests))
