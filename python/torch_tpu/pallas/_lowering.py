"""Has JAX write a function as StableHLO text that can be pasted into a program.

It imports JAX, so call _jax.require first.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import torch
from jax._src import config
from jax._src.interpreters import mlir
from jax._src.lib.mlir import ir
from jax._src.pallas import mpmd, pallas_call

from torch_tpu._ops import _jax
from torch_tpu.pallas import _interpreter
from torch_tpu.pallas._forms import ArrayType, is_wide
from torch_tpu.pallas._splice import SYMBOL, Module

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
    with _tracing_for(_jax.chip_for(target), any(is_wide(each.dtype) for each in inputs)):
        # A new function each time, since JAX would skip one that it has traced, with its effects.
        jitted = jax.jit(lambda *arrays: function(*arrays), keep_unused=True)
        traced = jitted.trace(*map(placeholder, inputs))
        results = tuple(map(type_of, traced.out_info))
        definitions = _lower_traced(traced, platform, is_interpreted)
        if '"lapack_' in definitions:  # those routines are in jaxlib, while XLA expands the TPU's
            definitions = _lower_traced(traced, "tpu", is_interpreted)
    return Module(definitions, results, re.sub("0x[0-9a-f]+", "", str(traced.jaxpr)))


def from_serialized(module: bytes) -> str:
    """The definitions in what jax.export calls mlir_module_serialized."""
    with mlir.make_ir_context() as context:
        return _definitions(mlir._jax.mlir.deserialize_portable_artifact(module, context))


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


@contextlib.contextmanager
def _tracing_for(chip: _jax.Chip, has_wide_input: bool) -> Iterator[None]:
    device = jax.sharding.AbstractDevice(chip.kind, chip.cores, "tpu")
    with (
        jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device)),
        # Or JAX would narrow the inputs. It is not always on, because Mosaic has no 64-bit types.
        jax.enable_x64(has_wide_input or config.enable_x64.value),
        # Overrules an InterpretParams, whose interpreter calls back into Python.
        _set(config.pallas_tpu_interpret_mode_context_manager, True),
        # A Mosaic call holds its locations, and its callers' would keep it out of the disk cache.
        config.include_full_tracebacks_in_locations(False),
    ):
        yield


@contextlib.contextmanager
def _set(setting: Any, value: object) -> Iterator[None]:
    before = setting.swap_local(value)
    try:
        yield
    finally:
        setting.set_local(before)


@functools.cache
def _pallas_rules(is_interpreted: bool) -> Any:
    """They choose the interpreter or Mosaic, whatever the kernel's `interpret` says."""

    def choosing(rule: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *values, **options: rule(*values, **options | {"interpret": is_interpreted})

    map_rule = mpmd._mpmd_map_fallback_lowering if is_interpreted else mpmd._mpmd_map_tpu_lowering
    return (
        (pallas_call.pallas_call_p, choosing(pallas_call._pallas_call_lowering)),
        (mpmd.mpmd_map_p, choosing(map_rule)),
    )


def _lower_traced(traced: Any, platform: str, is_interpreted: bool) -> str:
    parameters = mlir.LoweringParameters(
        override_lowering_rules=_pallas_rules(is_interpreted), hoist_constants_as_args=False
    )
    calls_back = NotImplementedError("it calls back into Python, as a print does")
    try:
        lowered = traced.lower(lowering_platforms=(platform,), _private_parameters=parameters)
    except ValueError as error:
        # A callback needs JAX's own client for the platform, and we keep JAX on the CPU.
        if "different from the lowering platform" in str(error):
            raise calls_back from error
        raise
    if lowered._lowering.compile_args.get("host_callbacks"):
        raise calls_back
    with mlir.make_ir_context():  # JAX keeps the module, so a copy is changed
        return _definitions(ir.Module.parse(mlir.module_to_bytecode(lowered.compiler_ir())))


def _definitions(module: Any) -> str:
    """Gives each symbol a name that no other kernel has. The generic form changes least."""
    members = [member.operation for member in module.body.operations]
    for position, member in enumerate(members):
        old = member.attributes["sym_name"].value
        new = SYMBOL if old == "main" else f"{SYMBOL}_{position}"
        ir.SymbolTable.replace_all_symbol_uses(old, new, module.operation)
        member.attributes["sym_name"] = ir.StringAttr.get(new)
        if old == "main":
            member.attributes["sym_visibility"] = ir.StringAttr.get("private")
            for name in ("arg_attrs", "res_attrs"):  # donations and shardings are the program's
                if name in member.attributes:
                    del member.attributes[name]
    texts = (member.get_asm(print_generic_op_form=True, use_local_scope=True) for member in members)
    return "".join(text.rstrip() + "\n" for text in texts)
