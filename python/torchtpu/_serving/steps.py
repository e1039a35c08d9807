"""One step of a model, as programs with few variants each: the layers, by the bucket of tokens,
and the head, by the bucket of rows whose logits are wanted."""

import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import Module
from torch.utils._pytree import tree_flatten, tree_unflatten

from torch_tpu import tpu
from torch_tpu._internal.sync import synchronize as end_program
from torch_tpu._reports._recompiles import RecompileWarning
from torch_tpu._startup import _settings
from torchtpu._serving import sampling
from torchtpu._serving.batches import Batch, Limits, Piece, bucket_of, buckets_up_to
from torchtpu._serving.replay import Replay, tensors_of

CACHE_BYTES_ON_A_CPU = 1 << 30  # there the device's memory is the machine's
_SCORED_AT_ONCE = 64  # tokens of a prompt, whose logits take too much memory together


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
    return {**tpu.stats(), "bytes": tpu.memory_allocated(), "python_runs": Replay.python_runs}


class States(NamedTuple):
    """What the layers give. Both have padding."""

    of_tokens: Tensor
    wanted: Tensor  # the last `wanted` rows of each piece


class Stepper:
    def __init__(
        self,
        limits: Limits,
        layers: Callable[[Batch], Tensor],  # gives a state for each token
        head: Callable[[Tensor], Tensor],  # gives logits for each state
        model: Module,
        caches: Iterable[Iterable[Tensor]],
    ) -> None:
        self.limits, self._model_layers = limits, layers
        weights = tensors_of(model)
        self._layers = Replay(self._run_layers, chain(weights, *caches))
        self._head = Replay(lambda states: head(states).float().contiguous(), weights)
        self._no_tokens = torch.zeros(limits.rows, dtype=torch.int32).to("tpu")

    def states_of(self, pieces: Sequence[Piece], earlier: Tensor | None = None) -> States:
        """Records the layers, and leaves their launch to what comes next. A token -1 - n stands for
        `earlier[n]`, so a step need not wait for the tokens that the one before it chose."""
        end_program()  # new weights, say, must not become part of the layers' program
        arrays, structure = tree_flatten(self.limits.arrange(pieces))
        self._layout = [array.shape for array in arrays], structure
        packed = numpy.concatenate(arrays, axis=None, dtype=numpy.int32)  # for a single upload
        earlier = self._no_tokens if earlier is None else earlier
        return self._layers(torch.from_numpy(packed).to("tpu"), earlier)

    def _run_layers(self, packed: Tensor, earlier: Tensor) -> States:
        shapes, structure = self._layout
        parts = packed.split([int(numpy.prod(shape)) for shape in shapes])
        arrays = [part.view(shape).clone() for part, shape in zip(parts, shapes, strict=True)]
        batch: Batch = tree_unflatten(arrays, structure)
        chosen = earlier[(-1 - batch.tokens).clamp(min=0)]
        tokens = torch.where(batch.tokens < 0, chosen, batch.tokens)
        states = self._model_layers(batch._replace(tokens=tokens)).contiguous()
        return States(states, states[batch.wanted_rows])

    def head_of(self, states: Tensor, rows: int) -> Tensor:
        """Logits in float32, for the first `rows` states. Further rows are padding."""
        end_program()
        logits = self._head(states[: bucket_of(rows, len(states))])
        end_program()
        return logits

    def score(
        self, states: States, first_row: int, following: Sequence[int], count: int
    ) -> list[NDArray[Any]]:
        """What `sampling.describe` says of the tokens that follow those from `first_row` on."""
        size, parts = min(_SCORED_AT_ONCE, self.limits.tokens), []
        for at in range(0, len(following), size):
            rows, targets = numpy.zeros((2, size), numpy.int32)
            used = min(size, len(following) - at)
            rows[:used], targets[:used] = first_row + at + numpy.arange(used), following[at:][:used]
            end_program()
            picked = states.of_tokens[torch.from_numpy(rows).to("tpu")]
            logits = self.head_of(picked, size)
            described = sampling.describe(logits, torch.from_numpy(targets).to("tpu"), count)
            parts.append([x.cpu().numpy()[:used] for x in described])
        return [numpy.concatenate(each) for each in zip(*parts, strict=True)]

    def rehearsal(self, tokens: int) -> list[Piece]:
        """A step of that size, whose requests lie in page 0."""
        length = self.limits.length
        counts = [min(length, tokens - at) for at in range(0, tokens, length)]
        return [Piece([0] * n, 0, [0] * n) for n in counts[: self.limits.requests]]

    def rehearse(self, tokens: int, rows: int) -> Tensor:
        states = self.states_of(self.rehearsal(tokens))
        return self.head_of(states.wanted, rows)

    def compile_all(
        self, use_logits: Callable[[Tensor], object], scored_count: int | None = None
    ) -> None:
        """With `scored_count`, also what `score` needs for that count."""
        for tokens in buckets_up_to(self.limits.tokens):
            states = self.states_of(self.rehearsal(tokens))
            end_program()
            if scored_count is not None:
                self.score(states, 0, [0], scored_count)
        for rows in buckets_up_to(self.limits.rows):
            use_logits(self.rehearse(1, rows))
