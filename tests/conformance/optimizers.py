"""Subjects from optim_db: a few steps in each configuration, plain, foreach and fused."""

import copy
import functools

import torch
from torch.testing._internal.common_optimizers import optim_db

from .subject import Case, Subject, summarize_call

_STEPS = 3
_SHAPES = ((4, 3), (2, 5))


def subjects():
    real = {torch.float32, torch.float64, torch.bfloat16}
    return [
        Subject(
            entry.name,
            frozenset(real | {torch.complex64} if entry.supports_complex else real),
            functools.partial(_make_cases, entry),
            entry.decorators,
        )
        for entry in optim_db
    ]


def _configurations(entry, dtype):
    flags = [flag for flag in ("foreach", "fused") if flag in entry.supported_impls]
    # Only "cuda" is offered the capturable configurations. Naming it makes no tensor there.
    for sample in entry.optim_inputs_func(device="cuda", dtype=dtype):
        for chosen in (None, *flags):
            yield {**sample.kwargs, **{flag: flag == chosen for flag in flags}}


def _make_cases(entry, dtype, checks, pick):
    if "forward" not in checks:
        return []
    problem = [[torch.randn(shape, dtype=dtype) for shape in _SHAPES] for _ in range(2)]
    return [
        Case(
            "forward",
            index,
            functools.partial(summarize_call, (), options),
            functools.partial(_train, entry, options, problem),
        )
        for index, options in pick(_configurations(entry, dtype))
    ]


def _train(entry, options, problem, place):
    options = copy.deepcopy(options)
    if options.get("capturable") and place.device.type == "cpu":
        options.update(capturable=False, foreach=False)  # The CPU has only the plain form of these.
    elif options.get("capturable"):
        options = place(options)
    weights, targets = place(problem)
    optimizer = entry.optim_cls([weight.requires_grad_() for weight in weights], **options)
    closure = functools.partial(_set_gradients, weights, targets, entry.only_supports_sparse_grads)
    for _ in range(_STEPS):
        optimizer.step(closure)
    # A line search keeps differences of nearly equal numbers, which are mostly rounding.
    state = [] if entry.step_requires_closure else [optimizer.state[each] for each in weights]
    return {"result": weights, "state": state}


def _set_gradients(weights, targets, is_sparse):
    """Of half the squared distance to the targets, which is returned."""
    loss = 0
    for weight, target in zip(weights, targets, strict=True):
        error = weight.detach() - target
        weight.grad = _some_rows(error) if is_sparse else error
        loss = loss + error.abs().square().sum() / 2
    return loss


def _some_rows(gradient):
    """A sparse gradient as an embedding makes it: not coalesced, and with a row twice."""
    rows = torch.tensor([[1, 0, 1]], device=gradient.device)
    return torch.sparse_coo_tensor(rows, gradient[rows[0]], gradient.shape, check_invariants=False)
