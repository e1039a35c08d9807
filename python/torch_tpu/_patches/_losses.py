"""The patch for losses."""

import functools
from typing import Any

import torch

from torch_tpu._startup import _versions


def sum_chunked_losses_in_float32() -> None:
    """linear_cross_entropy picks its precision by the device's name, and knows only CPU and CUDA.

    On any other it would take the softmax of half-precision logits in half precision.
    """
    if not _versions.HAS_CHUNKED_LOSSES:
        return
    options: Any = torch.nn.LinearCrossEntropyOptions
    adjust = options._adjust

    @functools.wraps(adjust)
    def adjust_as_on_cpu(
        self: Any,
        num_batches: int,
        in_features: int,
        num_classes: int,
        dtype: Any,
        device: Any = None,
        *others: Any,
        **keywords: Any,
    ) -> Any:
        if device is not None and device.type == "tpu":
            device = torch.device("cpu")
        return adjust(
            self, num_batches, in_features, num_classes, dtype, device, *others, **keywords
        )

    options._adjust = adjust_as_on_cpu
