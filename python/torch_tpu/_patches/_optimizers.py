"""Patches and hooks for torch.optim. Its steps are launched whole, or undone whole."""

import functools
import importlib
import itertools
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from torch_tpu import _C, _core
from torch_tpu._patches import _lookahead

_library = torch.library.Library("torchtpu", "FRAGMENT")
_library.define(
    "adam_step(Tensor(a!)[] self, Tensor[] grads, Tensor(b!)[] exp_avgs, Tensor(c!)[] exp_avg_sqs,"
    " Tensor(d!)[] max_exp_avg_sqs, Scalar lr, Scalar step_size, Scalar root_correction,"
    " Scalar beta1, Scalar beta2, Scalar weight_decay, Scalar eps, bool amsgrad, bool maximize,"
    " bool decoupled_weight_decay) -> ()"
)
_adam_step = torch.ops.torchtpu.adam_step.default  # see core/ops/rules/optimizer.c
_current = threading.local()


def make_adam_one_op() -> None:
    """Adam's default form spends longer in Python than a small model's whole step takes to run.

    A device cannot make the fused form the default, which would also move the step counts.
    """
    module: Any = importlib.import_module("torch.optim.adam")
    foreach = module._multi_tensor_adam

    @functools.wraps(foreach)
    def update(*tensors: Any, **settings: Any) -> None:
        if torch.compiler.is_compiling() or not _try_adam_step(*tensors, **settings):
            foreach(*tensors, **settings)

    module._multi_tensor_adam = update


def _try_adam_step(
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
    _adam_step(parameters, gradients, means, squares, peaks, *options)
    _C.adam_count_step(parameters, counts)
    return True


def start_momentum_at_zero() -> None:
    """SGD's first step copies each gradient, so a model's whole step would be compiled twice.

    With no dampening, an ordinary step from zeros gives the same.
    """
    module: Any = importlib.import_module("torch.optim.sgd")
    update = module.sgd

    @functools.wraps(update)
    def sgd(
        params: Any, d_p_list: Any, momentum_buffer_list: Any, *others: Any, **settings: Any
    ) -> None:
        is_plain = not torch.compiler.is_compiling() and not torch.is_grad_enabled()
        if (
            is_plain
            and settings.get("momentum")
            and not settings.get("dampening")
            and all(buffer is None for buffer in momentum_buffer_list)
            and all(grad.is_tpu and grad.layout == torch.strided for grad in d_p_list)
        ):
            momentum_buffer_list[:] = map(torch.zeros_like, d_p_list)
        update(params, d_p_list, momentum_buffer_list, *others, **settings)

    module.sgd = sgd


class _Update(NamedTuple):
    """What a step has changed on the host."""

    optimizer: Optimizer
    state_count: int  # of the parameters that had state before it
    parameters: list[tuple[Tensor, dict[str, Any]]]  # each with its group


def watch_steps() -> None:
    register_optimizer_step_pre_hook(_begin_step)
    register_optimizer_step_post_hook(_end_step)


def launch_after_zero_grad() -> None:
    """A step that is launched once its gradients are dropped need not store them."""
    owners: list[Any] = [Optimizer, torch.nn.Module]
    for owner in owners:
        owner.zero_grad = _then_resuming(owner.zero_grad)


def _then_resuming(zero_grad: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(zero_grad)
    def drop_and_resume(*args: Any, **kwargs: Any) -> None:
        try:
            zero_grad(*args, **kwargs)
        finally:
            if not torch.compiler.is_compiling():
                _resume_step(drops_gradients=True)

    return drop_and_resume


def _resume_step(drops_gradients: bool = False) -> None:
    """After a wrong guess some other call has launched it, and the gradients may be newer."""
    update = _current.__dict__.pop("put_off", None)
    if update is None:
        return
    try:
        _core.check("tt_resume_step")
    finally:
        if _core.call("tt_step_was_undone"):
            _undo_on_host(update, drops_gradients)


def _begin_step(optimizer: Optimizer, _args: object, _kwargs: object) -> None:
    if not torch.compiler.is_compiling():
        _resume_step()
        _current.start = id(optimizer), len(optimizer.state)


def _end_step(optimizer: Optimizer, _args: object, _kwargs: object) -> None:
    """Launches the step that an optimizer has just finished, so that each is the same program."""
    if torch.compiler.is_compiling():
        return
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    if not any(parameter.device.type == "tpu" for parameter in parameters):
        return
    _resume_step()  # of an optimizer that this one wraps
    caller = sys._getframe(1).f_back  # of the function that runs the hooks
    if _lookahead.comes_next("zero_grad", caller) and _core.call("tt_put_off_step"):
        _current.put_off = _update_of(optimizer)
        return
    try:
        _core.check("tt_end_step")
    except torch.OutOfMemoryError:
        if _core.call("tt_step_was_undone"):
            _undo_on_host(_update_of(optimizer), drops_gradients=True)
        raise


def _update_of(optimizer: Optimizer) -> _Update:
    owner, state_count = getattr(_current, "start", (None, 0))
    parameters = [
        (parameter, group)
        for group in optimizer.param_groups
        for parameter in group["params"]
        if parameter.grad is not None
    ]
    is_known = owner == id(optimizer)
    return _Update(optimizer, state_count if is_known else len(optimizer.state), parameters)


def _undo_on_host(update: _Update, drops_gradients: bool) -> None:
    """The core has put the tensors back. Copying the rest at every step would slow small models."""
    state = update.optimizer.state
    for parameter in list(itertools.islice(state, update.state_count, None)):
        if parameter.device.type == "tpu":
            del state[parameter]
    for parameter, group in update.parameters:
        if parameter.device.type == "tpu":
            _uncount_step(state.get(parameter, {}), group)
            if drops_gradients:
                parameter.grad = None


def _uncount_step(state: dict[str, Any], group: dict[str, Any]) -> None:
    step = state.get("step")
    if step is None or getattr(step, "is_tpu", False):
        return
    if "mu_product" in state:  # NAdam's, the one other number that PyTorch keeps on the host
        decay = 0.96 ** (float(step) * group["momentum_decay"])
        state["mu_product"] /= group["betas"][0] * (1 - decay / 2)
    state["step"] -= 1
