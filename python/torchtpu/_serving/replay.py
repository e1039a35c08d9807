"""Spares a step the model's Python, as a CUDA graph would: a function runs once for each shape of
its argument, and from then on is one op."""

from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from torch_tpu import _C

_T = TypeVar("_T")


def tensors_of(model: torch.nn.Module) -> list[Tensor]:
    """Parameters, buffers and plain attributes."""
    attributes = (x for module in model.modules() for x in vars(module).values())
    found = (*model.parameters(), *model.buffers(), *attributes)
    return [x for x in found if isinstance(x, Tensor) and x.device.type == "tpu"]


class Replay(Generic[_T]):
    """`state` is what the function reads or writes besides its argument. If it touches another
    tensor, reads a value or calls a collective, it simply runs each time."""

    def __init__(self, function: Callable[[_T], Tensor], state: Iterable[Tensor]) -> None:
        self._function = function
        self._state = list({id(tensor): tensor for tensor in state}.values())
        self._traced = _C.Traced("layers", self._run_on, lent_count=len(self._state))

    def __call__(self, argument: _T) -> Tensor:
        leaves, self._structure = tree_flatten(argument)
        self._keys = (
            torch._C._dispatch_tls_local_include_set(),
            torch._C._dispatch_tls_local_exclude_set(),
        )
        return cast(Tensor, self._traced([*self._state, *leaves])[0])

    def _run_on(self, *tensors: Any) -> list[Tensor]:
        # A trace turns Python's modes off, and torch.compile needs them.
        with torch._C._ForceDispatchKeyGuard(*self._keys), torch._C._EnableTorchFunction():
            return [self._function(tree_unflatten(tensors[len(self._state) :], self._structure))]
