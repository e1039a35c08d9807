"""The ends of a backward pass and of an optimizer's step.

There the pending work is launched, or undone for lack of memory.
"""

import functools
import itertools
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from torch_tpu import _core, _location

_current = threading.local()


def watch() -> None:
    autograd: Any = torch.autograd  # it has no hook for the start or the end of a pass
    autograd._engine_run_backward = _watched(autograd._engine_run_backward)
    register_optimizer_step_pre_hook(_begin_step)
    register_optimizer_step_post_hook(_end_step)


def _watched(run_backward: Any) -> Any:
    @functools.wraps(run_backward)
    @_location.hidden_from_dynamo
    def run_and_check(roots: Any, *args: Any, **kwargs: Any) -> Any:
        if _core.lost_addresses():
            _drop_gradients(roots, also_new=False)
        gradients = run_backward(roots, *args, **kwargs)
        try:
            _core.check("tt_end_backward")
        except torch.OutOfMemoryError:
            _drop_gradients(roots, also_new=kwargs.get("accumulate_grad", False))
            raise
        return gradients

    return run_and_check


def _drop_gradients(roots: Any, also_new: bool) -> None:
    """Those that a failed batch has lost, which would spoil each later pass.

    A new one, which nothing has been added to, is all the work of the pass that has just failed.
    """
    lost = _core.lost_addresses()
    for leaf in _leaves(roots):
        gradient = leaf.grad
        if type(gradient) is not torch.Tensor or gradient.is_sparse or leaf.device.type != "tpu":
            continue
        if gradient.untyped_storage().data_ptr() in lost or (also_new and not gradient._version):
            leaf.grad = None


def _leaves(roots: Any) -> Iterator[torch.Tensor]:
    nodes: list[Any] = [
        root.grad_fn if isinstance(root, torch.Tensor) else root.node for root in roots
    ]
    seen: set[Any] = {None}
    while nodes:
        if (node := nodes.pop()) in seen:
            continue
        seen.add(node)
        nodes.extend(earlier for earlier, _ in node.next_functions)
        if node.name() == "torch::autograd::AccumulateGrad":
            yield node.variable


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
