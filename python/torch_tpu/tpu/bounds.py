"""Bounds set by hand."""

import operator

import torch

from torch_tpu import _core
from torch_tpu._startup import _runtime

LARGEST_BOUND = 1 << 28  # positions in a padded program are int32


def mark_dynamic(tensor: torch.Tensor, dim: int, *, max: int) -> None:
    """Says that this dimension varies from step to step, and is never above `max`.

    Mark each step's tensor. From the second size on, one program padded to `max` serves them all.
    """
    size, bound = tensor.size(dim), operator.index(max)
    if not size <= bound <= LARGEST_BOUND:
        raise ValueError(
            f"max is {bound}, but must be at least the size of dimension {dim}, {size}, "
            f"and at most {LARGEST_BOUND}."
        )
    _runtime.configure()
    _core.call("tt_mark_dynamic", size, bound)
