"""An engine fills a stack of experts by one copy for each matrix, and programs of thousands of
copies would take minutes to compile. So a stack is first filled on the host, and uploaded whole."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter


def begin(layer: Module) -> None:
    """Once the layer has its stacks."""
    stacks = [x for name, x in layer.named_parameters() if name.startswith(("w13_", "w2_"))]
    awaited, filled = set[Tensor](stacks), dict[Tensor, Tensor]()

    def redirected(loader: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(loader)
        def load(param: Tensor, *others: Any, **named: Any) -> Any:
            if param in awaited and param not in filled:
                on_host = torch.zeros(param.shape, dtype=param.dtype, device="cpu")
                filled[param] = Parameter(on_host, requires_grad=False)
                vars(filled[param]).update(vars(param))
            return loader(filled.get(param, param), *others, **named)

        return load

    def upload() -> None:
        awaited.clear()  # later weights go straight to the device, since nothing need follow them
        while filled:
            stack, on_host = filled.popitem()
            stack.data.copy_(on_host)

    for stack in stacks:
        vars(stack)["weight_loader"] = redirected(vars(stack)["weight_loader"])
    vars(layer)["upload_stacks"] = upload


def finish(layer: Any) -> None:
    layer.upload_stacks()
