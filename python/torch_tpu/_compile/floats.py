"""Keeps a changing Python float, such as a learning rate, from compiling a graph for each value.

AOTAutograd turns such a float into a tensor only where it is an operand of plain arithmetic, and
otherwise specialises on it. These decompositions bring the optimizers' ops into that form, and
leave alone every call that has no such float.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import SymFloat, Tensor
from torch._ops import OpOverload

_aten = torch.ops.aten


def _scaled(op: OpOverload, first: Tensor, second: Any, *, alpha: Any = 1) -> Any:
    """first + alpha * second, or its like."""
    if not isinstance(alpha, SymFloat) and (alpha == 1 or not isinstance(second, SymFloat)):
        return NotImplemented
    dtype = torch.result_type(first, second)
    return op(first, _widened(second, dtype) * alpha).to(dtype)


def _scaled_pair(
    op: OpOverload, base: Tensor, first: Tensor, second: Tensor, value: Any = 1
) -> Any:
    """base + value * first * second, or the same with a division."""
    if not isinstance(value, SymFloat):
        return NotImplemented
    dtype = torch.promote_types(torch.result_type(base, first), torch.result_type(base, second))
    return (base + op(_widened(first, dtype) * value, second)).to(dtype)


def _widened(operand: Any, dtype: torch.dtype) -> Any:
    """The ops that these stand for round only once."""
    is_tensor = isinstance(operand, Tensor)
    return operand.to(torch.promote_types(dtype, torch.float32)) if is_tensor else operand


def _for_each(function: Callable[..., Tensor], *arguments: Any, **keywords: Any) -> Any:
    if not any(isinstance(each, SymFloat) for each in (*arguments, *keywords.values())):
        return NotImplemented
    columns = [x if isinstance(x, Sequence) else [x] * len(arguments[0]) for x in arguments]
    return [function(*row, **keywords) for row in zip(*columns, strict=True)]


_add = functools.partial(_scaled, _aten.add.Tensor)
_sub = functools.partial(_scaled, _aten.sub.Tensor)
_addcmul = functools.partial(_scaled_pair, _aten.mul.Tensor)
_addcdiv = functools.partial(_scaled_pair, _aten.div.Tensor)

DECOMPOSITIONS: dict[OpOverload, Callable[..., Any]] = {
    _aten.add.Tensor: _add,
    _aten.sub.Tensor: _sub,
    _aten.addcmul.default: _addcmul,
    _aten.addcdiv.default: _addcdiv,
} | {
    op: functools.partial(_for_each, function)
    for op, function in (
        (_aten._foreach_add.Scalar, _aten.add.Tensor),
        (_aten._foreach_sub.Scalar, _aten.sub.Tensor),
        (_aten._foreach_mul.Scalar, _aten.mul.Tensor),
        (_aten._foreach_div.Scalar, _aten.div.Tensor),
        (_aten._foreach_add.List, _add),
        (_aten._foreach_sub.List, _sub),
        (_aten._foreach_addcmul.Scalar, _addcmul),
        (_aten._foreach_addcdiv.Scalar, _addcdiv),
    )
}
