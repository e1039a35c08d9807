"""The usual step of Adam and AdamW as one op. See core/ops/rules/optimizer.c."""

from typing import Any

import torch
from torch import Tensor

from torch_tpu import _C, _core

_library = torch.library.Library("torchtpu", "FRAGMENT")
_library.define(
    "adam_step(Tensor(a!)[] self, Tensor[] grads, Tensor(b!)[] exp_avgs, Tensor(c!)[] exp_avg_sqs,"
    " Tensor(d!)[] max_exp_avg_sqs, Scalar lr, Scalar step_size, Scalar root_correction,"
    " Scalar beta1, Scalar beta2, Scalar weight_decay, Scalar eps, bool amsgrad, bool maximize,"
    " bool decoupled_weight_decay) -> ()"
)
_adam_step = torch.ops.torchtpu.adam_step.default


def try_step(
    parameters: list[Tensor],
    gradients: list[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    peaks: list[Tensor],
    counts: list[Tensor],
    **settings: Any,
) -> bool:
    """Takes the arguments of PyTorch's foreach Adam. Changes nothing unless it returns true.

    Narrower dtypes are left to PyTorch's own ops, which round between them.
    """
    numbers = [settings[name] for name in ("lr", "beta1", "beta2", "weight_decay", "eps")]
    if (
        settings["capturable"]
        or settings["differentiable"]
        or settings["grad_scale"] is not None
        or settings["found_inf"] is not None
        or not {float, int}.issuperset(map(type, numbers))
    ):
        return False
    steps_so_far = _C.adam_steps_so_far(parameters, gradients, counts)
    if steps_so_far is None:
        return False

    step = steps_so_far + 1
    lr, beta1, beta2, weight_decay, eps = map(float, numbers)
    options = (
        *(lr, lr / (1 - beta1**step), (1 - beta2**step) ** -0.5, beta1, beta2, weight_decay, eps),
        *(settings["amsgrad"], settings["maximize"], settings["decoupled_weight_decay"]),
    )
    tensors = (parameters, gradients, means, squares, peaks)
    if _core.call("tt_uses_stock_kernels"):  # which are for one parameter each
        for i in range(len(parameters)):
            _adam_step(*(each[i : i + 1] for each in tensors), *options)
    else:
        _adam_step(*tensors, *options)
    _C.adam_count_step(parameters, counts)
    return True
