"""Ops that only this back end has."""

from collections.abc import Sequence
from typing import Any, overload

import torch
from torch import Tensor

__all__ = ["optimization_barrier"]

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


def _copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor.clone() for tensor in tensors]


def _backward(_context: Any, gradients: list[Tensor]) -> list[Tensor]:
    return optimization_barrier(gradients)


_library.impl("barrier", _copies, "CPU")
_library.impl("barrier", _copies, "Meta")
torch.library.register_autograd("torchtpu::barrier", _backward, lib=_library)
