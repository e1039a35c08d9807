"""Ops that only this back end has."""

from collections.abc import Sequence
from typing import Any, overload

import torch
from torch import Tensor
from torch.nn import functional

__all__ = ["optimization_barrier", "ragged_dot", "splash_sdpa"]

_library = torch.library.Library("torchtpu", "FRAGMENT")
_library.define("barrier(Tensor[] tensors) -> Tensor[]")


@overload
def optimization_barrier(tensors: Tensor) -> Tensor: ...
@overload
def optimization_barrier(tensors: Sequence[Tensor]) -> list[Tensor]: ...
def optimization_barrier(tensors: Tensor | Sequence[Tensor]) -> Tensor | list[Tensor]:
    """The same values. The compiler finishes all of them before it starts on what uses any.

    Nothing is merged or moved across the barrier. Gradients pass through one of their own.
    """
    if isinstance(tensors, Tensor):
        return optimization_barrier([tensors])[0]
    return list(torch.ops.torchtpu.barrier(list(tensors))) if tensors else []


def splash_sdpa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    is_causal: bool = True,
    local_window_size: int | None = None,
    enable_gqa: bool = False,
    **tiling: object,
) -> Tensor:
    """Google's name for scaled_dot_product_attention, but causal by default.

    A window lets a query see that many keys before its own, and unless causal as many after it.
    We choose the tiles, so options for those are accepted and have no effect.
    """
    for name in tiling:
        if not name.startswith(("block_", "use_")) and not name.endswith("_layout"):
            raise TypeError(f"splash_sdpa() got an unexpected keyword argument {name!r}")
    enable_gqa |= q.size(-3) != k.size(-3)
    if local_window_size is None:
        return functional.scaled_dot_product_attention(
            q, k, v, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa
        )
    from torch.nn.attention import flex_attention as flex

    def is_near(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        after = 0 if is_causal else local_window_size
        return (query - key <= local_window_size) & (key - query <= after)

    mask = flex.create_block_mask(is_near, None, None, q.size(-2), k.size(-2), q.device)
    return flex.flex_attention(q, k, v, block_mask=mask, scale=scale, enable_gqa=enable_gqa)


def ragged_dot(lhs: Tensor, rhs: Tensor, group_sizes: Tensor) -> Tensor:
    """Multiplies consecutive groups of the rows of `lhs`, each by its own matrix of `rhs`."""
    return torch._grouped_mm(lhs, rhs, group_sizes.cumsum(0, dtype=torch.int32))


def _copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor.clone() for tensor in tensors]


def _backward(_context: Any, gradients: list[Tensor]) -> list[Tensor]:
    return optimization_barrier(gradients)


_library.impl("barrier", _copies, "CPU")
_library.impl("barrier", _copies, "Meta")
torch.library.register_autograd("torchtpu::barrier", _backward, lib=_library)
