"""Tells the core the bounds of torch._dynamo.mark_dynamic(tensor, dim, min=, max=).

A size's range in Dynamo will not do, since any guard narrows it, often to a huge number.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch_tpu import _core
from torch_tpu.tpu.bounds import LARGEST_BOUND


def pass_on(example_inputs: Sequence[Any], function: Callable[..., Any]) -> Callable[..., Any]:
    marks = [
        (position, mark.dim, mark.max)
        for position, example in enumerate(example_inputs)
        for mark in getattr(example, "_dynamo_dynamic_range", ())
        if mark.max is not None and mark.max <= LARGEST_BOUND
    ]
    if not marks:
        return function

    def run(*inputs: Any) -> Any:
        for position, dim, bound in marks:
            _core.call("tt_mark_dynamic", inputs[position].size(dim), bound)
        return function(*inputs)

    return run
