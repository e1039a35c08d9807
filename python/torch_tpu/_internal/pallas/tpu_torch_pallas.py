"""Google's table of kernels: those of a JaxCallable, and modules that a caller has exported."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_tpu._ops import _jax
from torch_tpu.pallas import _require_one_device
from torch_tpu.pallas._forms import ArrayType
from torch_tpu.pallas._kernel import run
from torch_tpu.pallas._splice import Module, Splice, by_key

_registered: dict[tuple[str, str], str] = {}
_splices: dict[object, Splice] = {}


class _Exported(Splice):
    """It has one text, whatever the target."""

    def __init__(self, name: str, module: Module, inputs: Sequence[ArrayType]) -> None:
        self._module = module
        super().__init__(name, list, inputs)

    def _lower(self, target: str) -> Module:
        return self._module


def register_custom_kernel(name: str, kernel_key: str, *, serialized_mlir_module: bytes) -> None:
    _jax.require(name)
    from torch_tpu.pallas import _lowering

    _registered[name, kernel_key] = _lowering.from_serialized(serialized_mlir_module)


def lookup_custom_kernel(name: str, kernel_key: str) -> bool:
    return (name, kernel_key) in _registered or kernel_key in by_key


def call_custom_kernel(
    name: str,
    kernel_key: str,
    *,
    inputs: Sequence[Tensor],
    output_shapes: Sequence[Tensor],
    donate_argnums: Sequence[int] = (),
    device_assignment: Sequence[int] = (),
) -> list[Tensor]:
    _require_one_device(f"The kernel '{name}'", len(device_assignment) or 1)
    if not lookup_custom_kernel(name, kernel_key):
        raise RuntimeError(f"The kernel '{name}' was not registered under {kernel_key!r}.")
    splice = by_key.get(kernel_key)
    if splice is None:
        definitions = _registered[name, kernel_key]
        key = (name, definitions, _types(inputs), _types(output_shapes))
        if key not in _splices:
            _splices[key] = _Exported(name, Module(definitions, key[3], ""), key[2])
        splice = _splices[key]
    with torch.no_grad():
        return run(splice, inputs, donate_argnums)


def _types(tensors: Sequence[Tensor]) -> tuple[ArrayType, ...]:
    return tuple(ArrayType(tuple(tensor.shape), tensor.dtype) for tensor in tensors)
