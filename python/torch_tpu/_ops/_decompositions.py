"""The second tier of ops: PyTorch's own decompositions, for what no rule in C covers.

The bridge calls what `find` returns under a trace, once for each signature, and keeps the outcome
as one fragment. A call that returns `NotImplemented` goes on to the CPU fallback, and so does one
that leads back to itself.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

Kernel = Callable[..., Any]

# These decompose into a primitive of another name, which only calls them again.
_RENAMED_PRIMITIVES = frozenset(
    {
        "bitwise_left_shift",
        "bitwise_right_shift",
        "erfinv",
        "flip",
        "i0",
        "special_bessel_j0",
        "special_bessel_j1",
        "special_erfcx",
        "special_i0e",
        "special_i1",
        "special_i1e",
        "special_ndtri",
        "special_spherical_bessel_j0",
        "special_zeta",
    }
)


@functools.cache
def find(name: str, overload: str) -> Kernel | None:
    """Returns a function that computes this overload from other ops, or None if there is none.

    `name` is qualified, as in "aten::add_", and `overload` is empty for the default one.
    """
    if (name, overload) == ("aten::_fused_moving_avg_obs_fq_helper", ""):
        return _start_observer
    namespace, _, plain_name = name.partition("::")
    if namespace != "aten" or not hasattr(torch.ops.aten, plain_name):
        return None
    op = getattr(getattr(torch.ops.aten, plain_name), overload or "default", None)
    functional = None if op is None or op.is_view else _functional_form(op)
    if op is None or functional is None:
        return None
    kernel = functools.partial(_decompose, functional)
    out_names = [argument.name for argument in op._schema.arguments if argument.is_out]
    if out_names:
        return functools.partial(_call_with_out, kernel, out_names)
    return kernel if op is functional else functools.partial(_call_in_place, kernel)


def _start_observer(x: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """The first call of a per-channel observer sizes its state, which a rule cannot do."""
    lowest, highest, scale, zero_point, *_, axis = args[2:10]
    if lowest.numel() > 0:
        return NotImplemented
    for state, start in (lowest, torch.inf), (highest, -torch.inf), (scale, 1), (zero_point, 0):
        state.resize_(x.shape[axis]).fill_(start)
    return torch._fused_moving_avg_obs_fq_helper(x, *args, **kwargs)


def _functional_form(op: OpOverload) -> OpOverload | None:
    """The overload with the same inputs that returns new tensors, if it has a decomposition."""
    name = op._opname
    if name.startswith("__i") and op._schema.is_mutable:
        name = "__" + name.removeprefix("__i")
    elif not name.endswith("__"):
        name = name.removesuffix("_")
    if name in _RENAMED_PRIMITIVES or hasattr(torch.ops.prims, name):
        return None
    packet = getattr(torch.ops.aten, name, None)
    if packet is None:
        return None
    for overload in packet.overloads():
        candidate: OpOverload = getattr(packet, overload)
        has_out = any(argument.is_out for argument in candidate._schema.arguments)
        if not has_out and candidate in decomposition_table and _inputs(candidate) == _inputs(op):
            return candidate
    return None


def _inputs(op: OpOverload) -> list[tuple[str, str]]:
    return [(each.name, str(each.type)) for each in op._schema.arguments if not each.is_out]


def _decompose(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("generator") is not None:
        return NotImplemented  # PyTorch's decompositions draw from the default generator only.
    return decomposition_table[op](*args, **kwargs)


def _call_in_place(kernel: Kernel, target: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
    result = kernel(target, *args, **kwargs)
    if result is NotImplemented:
        return result
    if result.shape != target.shape:
        raise RuntimeError(
            f"output with shape {list(target.shape)} doesn't match the broadcast shape "
            f"{list(result.shape)}"
        )
    _write(target, result)
    return target


def _call_with_out(kernel: Kernel, out_names: list[str], /, *args: Any, **kwargs: Any) -> Any:
    outs = [kwargs.pop(name) for name in out_names]
    results = kernel(*args, **kwargs)
    if results is NotImplemented:
        return results
    for out, result in zip(tree_leaves(outs), tree_leaves(results), strict=True):
        if result is not None:
            _write(out, result)
    if isinstance(outs[0], list):
        return None  # An op that fills a list of tensors returns nothing.
    return outs[0] if len(outs) == 1 else tuple(outs)


def _write(target: torch.Tensor, result: torch.Tensor) -> None:
    if not torch.can_cast(result.dtype, target.dtype):
        raise RuntimeError(
            f"result type {result.dtype} can't be cast to the desired output type {target.dtype}"
        )
    if target.shape != result.shape:
        target.resize_(result.shape)
    target.copy_(result)
