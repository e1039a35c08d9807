"""LoRA adapters in a fixed number of slots, so that neither a batch's mix of them nor loading
another changes a program. All slots make one wide product, of which each token keeps its own
part."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import functional

from torch_tpu._internal.sync import synchronize as end_program


class Pair:
    """The two matrices of one projection, in every slot."""

    def __init__(self, slots: int, rank: int, inputs: int, outputs: int, dtype: torch.dtype):
        self.down, self.up = (
            torch.zeros(slots, rank, width, dtype=dtype).to("tpu") for width in (inputs, outputs)
        )

    def shrink(self, x: Tensor, adapters: Tensor) -> Tensor:
        """`adapters` has each token's slot, counted from 1, or 0 for none."""
        slots, rank, _ = self.down.shape
        narrow = functional.linear(x.to(self.down.dtype), self.down.flatten(0, 1))
        owners = torch.arange(slots * rank, dtype=torch.int32, device=x.device) // rank + 1
        return torch.where(adapters[:, None] == owners, narrow, 0)

    def expand(self, narrow: Tensor) -> Tensor:
        return narrow @ self.up.flatten(0, 1)


def added(y: Tensor, x: Tensor, pairs: Iterable[Pair], adapters: Tensor) -> Tensor:
    """`y` is the result of fused projections of `x`, and the leading ones have a pair each."""
    changes = torch.cat([pair.expand(pair.shrink(x, adapters)) for pair in pairs], 1)
    return y + functional.pad(changes, (0, y.size(1) - changes.size(1))).to(y.dtype)


def tensors_of(pairs: Iterable[Pair]) -> list[Tensor]:
    return [tensor for pair in pairs for tensor in (pair.down, pair.up)]


def fill(slot: int, matrices: Iterable[tuple[Pair, Tensor, Tensor]]) -> None:
    """Takes each pair's A and B on the host, of any rank that fits. `slot` counts from 0."""
    end_program()
    index = torch.tensor([slot]).to("tpu")
    for pair, down, up in matrices:
        if not up.isfinite().all():  # other slots' tokens multiply it by 0, so move the NaN
            down, up = torch.full_like(down, torch.nan), torch.zeros_like(up)
        for stack, matrix in (pair.down, down), (pair.up, up.T):
            padded = torch.zeros(1, *stack.shape[1:], dtype=stack.dtype)
            padded[0, : len(matrix)] = matrix
            stack.index_copy_(0, index, padded.to("tpu"))
    end_program()
