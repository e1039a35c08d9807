"""Finds the steps of a script that knows nothing of them.

A training step ends when the script's first optimizer has stepped. Without an optimizer, a step is
a call of the first outermost module that has weights.
"""

import functools
import sys
import traceback
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import optimizer as optimizers
from torch.utils._pytree import tree_leaves

from torch_tpu._reports import _location, _profiling
from torchtpu._trial.inside import Enough, Job

_TOKEN_TYPES = torch.int64, torch.int32


class Steps:
    """A subclass fills in the methods that begin with `on_`."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.count = 0
        self.models: list[nn.Module] = []
        self.optimizers: list[torch.optim.Optimizer] = []
        self.batch_size: int | None = None  # of the model's first input
        self.input_bytes = 0
        self.token_count = 0  # the size of that input, if it holds integers
        self.call_line = ""
        self.is_optimizing = False
        self._met: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._pacer: torch.optim.Optimizer | None = None
        self._has_begun = False
        self._result: object = None

    def on_first_call(self) -> None:
        """Initialisation is over."""

    def on_new_model(self, model: nn.Module) -> None:
        """Before its first call."""

    def on_call(self) -> None:
        """Before each call of the first model."""

    def on_return(self) -> None:
        """After each."""

    def on_backward(self, loss: Tensor) -> None:
        """Before the pass."""

    def on_update(self, optimizer: torch.optim.Optimizer) -> None:
        """Before any optimizer's step."""

    def on_updated(self, optimizer: torch.optim.Optimizer) -> None:
        """After it."""

    def on_step(self) -> None:
        """One has ended, and `count` includes it."""

    def run(self) -> None:
        self._watch_optimizers()
        self._watch_backward()
        hook = nn.modules.module.register_module_forward_pre_hook(self._meet)
        self.job.run_script()
        hook.remove()
        is_in_a_call = self.models and not self.optimizers and self.count < self.job.steps
        if is_in_a_call or not self.count:
            self.count += 1
            self.on_step()

    def _end_step(self) -> None:
        self.count += 1
        self.on_step()
        self.job.tell("step", self.count)
        if self.count >= self.job.steps:
            raise Enough

    def _meet(self, module: nn.Module, args: Any) -> None:
        if torch.compiler.is_compiling() or module in self._met:
            return
        self._met.add(module)
        callers = list(_profiling.running_modules(sys._getframe()))
        if any(each in self.models for each in callers) or next(module.parameters(), None) is None:
            return
        self.models.append(module)
        self.on_new_model(module)
        if len(self.models) == 1:
            self.on_first_call()
            # PyTorch has listed the hooks for this call already.
            self._before_call(module, args, _keywords_of_call())
            module.register_forward_pre_hook(self._before_call, with_kwargs=True, prepend=True)
            module.register_forward_hook(self._after_call)

    def _before_call(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_compiling() or module is not self.models[0]:
            return
        if self._has_begun and not self.optimizers:
            self._end_step()
        self._has_begun, self._result = True, None
        inputs = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor) and x.dim()]
        self.batch_size = inputs[0].size(_batch_axis(module, inputs[0])) if inputs else None
        self.input_bytes = sum(
            x.numel() * x.element_size() for x in inputs if x.device.type == "tpu"
        )
        self.token_count = inputs[0].numel() if inputs and inputs[0].dtype in _TOKEN_TYPES else 0
        self.call_line = self.call_line or _location.own_line()
        self.on_call()

    def _after_call(self, module: nn.Module, _args: Any, result: Any) -> None:
        if not torch.compiler.is_compiling() and module is self.models[0]:
            self._result = None if self.optimizers else result  # what is dropped is never computed
            self.on_return()

    def _watch_optimizers(self) -> None:
        def before(optimizer: torch.optim.Optimizer, _args: Any, _kwargs: Any) -> None:
            self.on_update(optimizer)
            self.is_optimizing = True

        def after(optimizer: torch.optim.Optimizer, _args: Any, _kwargs: Any) -> None:
            self.is_optimizing = False
            self.on_updated(optimizer)
            self._pacer = self._pacer or optimizer
            if optimizer is self._pacer:
                self._end_step()

        _call_first(torch.optim.Optimizer, "__init__", self.optimizers.append)
        optimizers.register_optimizer_step_pre_hook(_location.hidden_from_dynamo(before))
        optimizers.register_optimizer_step_post_hook(_location.hidden_from_dynamo(after))

    def _watch_backward(self) -> None:
        def before(roots: Any) -> None:
            # Each mode sees the call, and makes it again without itself.
            if not torch._C._len_torch_function_stack():
                self.on_backward(roots if isinstance(roots, Tensor) else roots[0])

        _call_first(torch.autograd, "backward", before)


def _batch_axis(model: nn.Module, given: Tensor) -> int:
    """PyTorch's recurrent and attention layers take the sequence first, unless told otherwise."""
    first = next((each for each in model.modules() if [*each.parameters(False)]), None)
    return int(given.dim() == 3 and not getattr(first, "batch_first", True))


def _call_first(owner: Any, name: str, observe: Callable[[Any], None]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def observed(first: Any, *args: Any, **kwargs: Any) -> Any:
        observe(first)
        return original(first, *args, **kwargs)

    setattr(owner, name, observed)


def _keywords_of_call() -> Any:
    """A hook for all modules is not given them."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return next(x for x in frames if x.f_code is nn.Module._call_impl.__code__).f_locals["kwargs"]
