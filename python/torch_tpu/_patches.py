"""Every patch of PyTorch, each with its reason. tests/test_patches.py says when one can go."""

import functools
from typing import Any

import torch


def apply() -> None:
    _route_the_default_compiler()


def _route_the_default_compiler() -> None:
    """Plain torch.compile means Inductor, which has no hook for a device to bring its own compiler.

    For "tpu" it would generate Pallas kernels that call Google's package.
    """
    wrapper = torch._TorchCompileInductorWrapper
    inductor: Any = wrapper.__call__

    @functools.wraps(inductor)
    def compile_graph(self: Any, module: Any, inputs: Any, **keywords: Any) -> Any:
        from torch_tpu._compile import backend

        if type(self) is wrapper and backend.uses_device(module):
            return backend.compile_graph(module, inputs)
        return inductor(self, module, inputs, **keywords)

    wrapper.__call__ = compile_graph  # type: ignore[method-assign, assignment]
