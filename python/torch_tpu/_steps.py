"""The end of an optimizer's step, where its work is launched, or undone for lack of memory."""

import itertools
import threading
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from torch_tpu import _core

_current = threading.local()


def watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_begin_step)
    register_optimizer_step_post_hook(_end_step)


def _begin_step(optimizer: Optimizer, _args: object, _kwargs: object) -> None:
    if not torch.compiler.is_compiling():
        _current.start = id(optimizer), len(optimizer.state)


def _end_step(optimizer: Optimizer, _args: object, _kwargs: object) -> None:
    """Launches the step that an optimizer has just finished, so that each is the same program."""
    if torch.compiler.is_compiling():
        return
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    if not any(parameter.device.type == "tpu" for parameter in parameters):
        return
    try:
        _core.check("tt_end_step")
    except torch.OutOfMemoryError:
        if _core.call("tt_step_was_undone"):
            _undo_on_host(optimizer)
        raise


def _undo_on_host(optimizer: Optimizer) -> None:
    """The core has put the tensors back. Copying the rest at every step would slow small models."""
    owner, state_count = getattr(_current, "start", (None, 0))
    if owner == id(optimizer):
        for parameter in list(itertools.islice(optimizer.state, state_count, None)):
            if parameter.device.type == "tpu":
                del optimizer.state[parameter]
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter.device.type == "tpu" and parameter.grad is not None:
                _uncount_step(optimizer.state.get(parameter, {}), group)
                parameter.grad = None


def _uncount_step(state: dict[str, Any], group: dict[str, Any]) -> None:
    step = state.get("step")
    if step is None or getattr(step, "is_tpu", False):
        return
    if "mu_product" in state:  # NAdam's, the one other number that PyTorch keeps on the host
        decay = 0.96 ** (float(step) * group["momentum_decay"])
        state["mu_product"] /= group["betas"][0] * (1 - decay / 2)
    state["step"] -= 1
