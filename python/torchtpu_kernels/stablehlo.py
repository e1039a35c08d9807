"""Has JAX lower a function for a chip that it has not opened, as text to paste into a program."""

import contextlib
import dataclasses
import functools
import json
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax._src import config
from jax._src.interpreters import mlir
from jax._src.lib.mlir import ir
from jax._src.pallas import mpmd, pallas_call

from torchtpu_kernels import SYMBOL, Chip

_HEX_BOOLEANS = re.compile(r'dense<"0x([0-9A-F]+)"> : (tensor<((?:\d+x)+)i1>)')


@contextlib.contextmanager
def tracing_for(chip: Chip, has_wide_input: bool) -> Iterator[None]:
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
def _pallas_rules(is_interpreted: bool, vmem_bytes: int | None) -> Any:
    """They choose the interpreter or Mosaic, whatever the kernel's `interpret` says."""

    def choosing(rule: Callable[..., Any]) -> Callable[..., Any]:
        def lower(*values: Any, **options: Any) -> Any:
            if vmem_bytes:
                given = options["compiler_params"]
                options["compiler_params"] = dataclasses.replace(given, vmem_limit_bytes=vmem_bytes)
            return rule(*values, **options | {"interpret": is_interpreted})

        return lower

    map_rule = mpmd._mpmd_map_fallback_lowering if is_interpreted else mpmd._mpmd_map_tpu_lowering
    return (
        (pallas_call.pallas_call_p, choosing(pallas_call._pallas_call_lowering)),
        (mpmd.mpmd_map_p, choosing(map_rule)),
    )


def lower_traced(
    traced: Any, platform: str, is_interpreted: bool, vmem_bytes: int | None = None
) -> str:
    """`vmem_bytes` is the fast memory that each Pallas call may use, if not the default."""
    parameters = mlir.LoweringParameters(
        override_lowering_rules=_pallas_rules(is_interpreted, vmem_bytes),
        hoist_constants_as_args=False,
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
        return definitions_of(ir.Module.parse(mlir.module_to_bytecode(lowered.compiler_ir())))


def definitions_of(module: Any) -> str:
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
    return "".join(_HEX_BOOLEANS.sub(_spelled_out, text).rstrip() + "\n" for text in texts)


def _spelled_out(constant: re.Match[str]) -> str:
    """In hex a boolean is a bit to an older MLIR and a byte to a newer. All read a list."""
    digits, tensor_type, sizes = constant.groups()
    shape = [int(size) for size in sizes.split("x")[:-1]]
    values, count = np.frombuffer(bytes.fromhex(digits), np.uint8), math.prod(shape)
    if len(values) != count:
        values = np.unpackbits(values, count=count, bitorder="little")
    return f"dense<{json.dumps(values.astype(bool).reshape(shape).tolist())}> : {tensor_type}"
