"""Has JAX write a function as StableHLO text that can be pasted into a program.

It imports JAX, so call _jax.require first.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import torch
from jax._src.interpreters import mlir

from torch_tpu._ops import _jax
from torch_tpu.pallas import _interpreter
from torch_tpu.pallas._forms import ArrayType, is_wide
from torch_tpu.pallas._splice import Module
from torchtpu_kernels import stablehlo

_DTYPE_NAMES = (
    *("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
    *("float8_e5m2", "float8_e4m3fn", "float8_e5m2fnuz", "float8_e4m3fnuz", "float8_e8m0fnu"),
)
_JAX_DTYPES = {getattr(torch, name): jax.numpy.dtype(name) for name in _DTYPE_NAMES}
_TORCH_DTYPES = {name: getattr(torch, name) for name in _DTYPE_NAMES}


def placeholder(of: ArrayType) -> Any:
    if of.dtype not in _JAX_DTYPES:
        raise TypeError(f"{of.dtype} is not supported")
    return jax.ShapeDtypeStruct(of.shape, _JAX_DTYPES[of.dtype], weak_type=of.is_number)


def type_of(array: Any) -> ArrayType:
    if not hasattr(array, "dtype"):
        raise TypeError(f"results are arrays in tuples, lists and dicts, not a {type(array)}")
    if str(array.dtype) not in _TORCH_DTYPES:
        raise TypeError(f"a result of dtype {array.dtype} is not supported")
    return ArrayType(tuple(array.shape), _TORCH_DTYPES[str(array.dtype)])


def lower(function: Callable[..., Any], inputs: Sequence[ArrayType], target: str) -> Module:
    """The function takes arrays and returns a list of them."""
    platform = target if target in ("cpu", "cuda") else "tpu"
    is_interpreted = platform != "tpu"
    _interpreter.extend()
    with stablehlo.tracing_for(_jax.chip_for(target), any(is_wide(each.dtype) for each in inputs)):
        # A new function each time, since JAX would skip one that it has traced, with its effects.
        jitted = jax.jit(lambda *arrays: function(*arrays), keep_unused=True)
        traced = jitted.trace(*map(placeholder, inputs))
        results = tuple(map(type_of, traced.out_info))
        definitions = stablehlo.lower_traced(traced, platform, is_interpreted)
        if '"lapack_' in definitions:  # those routines are in jaxlib, while XLA expands the TPU's
            definitions = stablehlo.lower_traced(traced, "tpu", is_interpreted)
    return Module(definitions, results, re.sub("0x[0-9a-f]+", "", str(traced.jaxpr)))


def from_serialized(module: bytes) -> str:
    """The definitions in what jax.export calls mlir_module_serialized."""
    with mlir.make_ir_context() as context:
        return stablehlo.definitions_of(
            mlir._jax.mlir.deserialize_portable_artifact(module, context)
        )


def pullback(
    function: Callable[..., Any], input_count: int, wanted: Sequence[int], given: Sequence[int]
) -> Callable[..., Any]:
    """From the inputs and the gradients of the `given` results to those of the `wanted` inputs."""

    def gradients(*arrays: Any) -> Any:
        def forward(*varying: Any) -> list[Any]:
            inputs = dict(enumerate(arrays[:input_count])) | dict(zip(wanted, varying, strict=True))
            results = function(*inputs.values())
            return [results[position] for position in given]

        _, pull = jax.vjp(forward, *(arrays[position] for position in wanted))
        # For complex numbers, PyTorch's gradients are the conjugates of JAX's.
        return [each.conj() for each in pull([each.conj() for each in arrays[input_count:]])]

    return gradients
