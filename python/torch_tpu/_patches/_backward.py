"""The patch for backward passes, since autograd has no hook for the start or the end of one."""

import functools
from collections.abc import Iterator
from typing import Any

import torch

from torch_tpu import _core
from torch_tpu._reports import _location


def watch_passes() -> None:
    """A pass that does not fit in memory raises at its end, and leaves no gradient half made.

    It also stays on its thread. Autograd starts its devices' threads at the first pass, perhaps
    before we came, and the bridge has a thread do without them only once it has run an op.
    """
    autograd: Any = torch.autograd
    run_backward = autograd._engine_run_backward

    @functools.wraps(run_backward)
    @_location.hidden_from_dynamo
    def run_and_check(roots: Any, *args: Any, **kwargs: Any) -> Any:
        if not _core.call("tt_is_open"):
            return run_backward(roots, *args, **kwargs)
        if autograd.is_multithreading_enabled():
            with autograd.set_multithreading_enabled(False):
                return run_and_check(roots, *args, **kwargs)
        if _core.lost_addresses():
            _drop_gradients(roots, also_new=False)
        gradients = run_backward(roots, *args, **kwargs)
        try:
            _core.check("tt_end_backward")
        except torch.OutOfMemoryError:
            _drop_gradients(roots, also_new=kwargs.get("accumulate_grad", False))
            raise
        return gradients

    autograd._engine_run_backward = run_and_check


def _drop_gradients(roots: Any, also_new: bool) -> None:
    """Those that a failed batch has lost, which would spoil each later pass.

    A new one, which nothing has been added to, is all the work of the pass that has just failed.
    """
    lost = _core.lost_addresses()
    for leaf in _leaves(roots):
        gradient = leaf.grad
        is_plain = type(gradient) is torch.Tensor and gradient.layout == torch.strided
        if gradient is None or not is_plain or leaf.device.type != "tpu":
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
