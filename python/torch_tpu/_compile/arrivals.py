"""Inputs that are the pending result of a functional collective, as under tensor parallelism.

AOTAutograd takes the tensor out of such a wrapper, and leaves `requires_grad` behind on it. The
input would get no gradient, with no error. So we take it out first, in a way that autograd sees.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor

Compile = Callable[[Sequence[Any]], Callable[..., Any]]


class _Arrive(torch.autograd.Function):
    @staticmethod
    def forward(_context: Any, pending: Any) -> Any:
        return pending.trigger_wait().detach()

    @staticmethod
    def backward(_context: Any, gradient: Any) -> Any:
        return gradient


def _loses_its_gradient(value: object) -> bool:
    return isinstance(value, AsyncCollectiveTensor) and value.requires_grad


def _arrived(value: Any) -> Any:
    return _Arrive.apply(value) if _loses_its_gradient(value) else value  # type: ignore[no-untyped-call]


def compile_for_arrived(compile_for: Compile, examples: Sequence[Any]) -> Callable[..., Any]:
    if not any(map(_loses_its_gradient, examples)):
        return compile_for(examples)
    function = compile_for([*map(_arrived, examples)])
    return lambda *inputs: function(*map(_arrived, inputs))
