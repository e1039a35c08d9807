"""Judges the device's results against the CPU's. A fault is a line of text, and None is a pass."""

import torch
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_leaves

from .subject import summarize, tensors_in
from .tolerances import CPU_ERROR_FACTOR, FLOAT32_LIMIT, SINGLE


def describe_error(error):
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {' '.join(lines[:2])[:300]}"


def error_fault(actual, expected):
    if not isinstance(actual, Exception):
        return f"no error, but the CPU raises {describe_error(expected)}"
    if not isinstance(actual, type(expected)):
        return f"{describe_error(actual)}, but the CPU raises {describe_error(expected)}"
    return None


def _pairs(actual, expected):
    named = tree_flatten_with_path(expected)[0]
    return [
        (keystr(path).replace("'", ""), ours, theirs)
        for (path, theirs), ours in zip(named, tree_leaves(actual), strict=True)
    ]


def _metadata(value):
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.layout
    return type(value)


def metadata_fault(actual, expected):
    if len(tree_leaves(actual)) != len(tree_leaves(expected)):
        return f"{len(tree_leaves(actual))} results, not {len(tree_leaves(expected))}"
    for name, ours, theirs in _pairs(actual, expected):
        if _metadata(ours) != _metadata(theirs):
            return f"{name} is {summarize(ours)}, not {summarize(theirs)}"
    return None


def layout(results):
    """The strides that matter in each result, and whether it is a view of an argument."""
    arguments = results.get("argument", ())
    return [
        (
            [stride for size, stride in zip(each.shape, each.stride(), strict=True) if size > 1],
            "view" if any(torch._C._is_alias_of(each, other) for other in arguments) else "new",
        )
        for each in tensors_in(results["result"])
        if each.layout == torch.strided and each.numel() > 0
    ]


def value_fault(actual, expected, tolerance, exact=None):
    """`tolerance` maps a dtype to (rtol, atol). `exact` is the float64 run, to judge by instead."""
    truths = tree_leaves(expected if exact is None else exact)
    for (name, ours, theirs), truth in zip(_pairs(actual, expected), truths, strict=True):
        if isinstance(theirs, (torch.Tensor, float, complex)):
            ours, theirs, truth = map(_as_dense, (ours, theirs, truth))
            fault = _tensor_fault(ours, theirs, truth, *tolerance(theirs.dtype))
        else:
            fault = None if ours == theirs else f"is {ours}, not {theirs}"
        if fault:
            return f"{name} {fault}"
    return None


def _as_dense(value):
    return value.to_dense() if isinstance(value, torch.Tensor) else torch.tensor(value)


def _tensor_fault(ours, theirs, truth, rtol, atol):
    if theirs.is_floating_point() or theirs.is_complex():
        is_close = _is_close(ours, theirs, truth, rtol, atol)
    else:
        is_close = ours == theirs
    if is_close.all():
        return None
    wrong = (~is_close).nonzero()
    gaps = (_widened(ours) - _widened(theirs)).abs()[~is_close].nan_to_num(torch.inf)
    worst = tuple(wrong[gaps.argmax()].tolist())
    return (
        f"differs in {len(wrong)} of {theirs.numel()}; at {list(worst)} "
        f"it is {ours[worst].item():.9g}, not {theirs[worst].item():.9g}"
    )


def _widened(tensor):
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def _is_close(ours, theirs, truth, rtol, atol):
    is_single, has_truth = theirs.dtype in SINGLE, truth is not theirs
    ours, theirs = _widened(ours), _widened(theirs)
    is_close = torch.isclose(ours, theirs, rtol, atol, equal_nan=True)
    if not has_truth or truth.shape != theirs.shape or is_close.all():
        return is_close
    slack = CPU_ERROR_FACTOR * (theirs - truth).abs().nan_to_num(0, 0).max()
    is_near = (ours - truth).abs() <= atol + rtol * truth.abs() + slack
    if is_single:
        is_near &= (ours - theirs).abs() <= FLOAT32_LIMIT * theirs.abs().clamp(min=1)
    return is_close | (is_near & truth.isfinite() & theirs.isfinite())
