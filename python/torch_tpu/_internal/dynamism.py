"""Google's home for mark_dynamic."""

import torch

from torch_tpu import tpu


def mark_dynamic(tensor: torch.Tensor, dimension: int, lower_bound: int, upper_bound: int) -> None:
    if tensor.size(dimension) < lower_bound:
        raise ValueError(
            f"lower_bound is {lower_bound}, but dimension {dimension} has size "
            f"{tensor.size(dimension)}."
        )
    tpu.mark_dynamic(tensor, dimension, max=upper_bound)
