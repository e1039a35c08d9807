"""Answers the core's requests for tuned kernels, until the core's process ends.

Its standard input is a socket. A request is a line of JSON: see core/engine/program/kernels.c. An
answer is a kind and a size, as native 32-bit words, and then that much text.
"""

import json
import os
import socket
import struct
from collections.abc import Callable
from typing import Any

from torchtpu_kernels import CHIPS, SYMBOL, tuning

_KERNEL, _NONE, _ERROR = range(3)
_DTYPES = {"bf16": "bfloat16", "f32": "float32", "i32": "int32", "i1": "bool"}
_DTYPES |= {"f8E4M3FN": "float8_e4m3fn", "f8E5M2": "float8_e5m2"}


def write(request: dict[str, Any]) -> str | None:
    """The definitions of the kernel's symbol, or None where no tuning has been published."""
    chip = tuning.chip_named(request["chip"])
    if chip is None:
        return None
    try:
        import jax

        from torchtpu_kernels import attention, grouped, paged, stablehlo
    except ImportError as error:
        raise ImportError(f"{error}. Run: pip install 'torchtpu[pallas]'") from error

    tuned = tuning.CAUTIOUS if request["attempt"] else tuning.BY_CHIP[chip]
    functions: dict[str, Callable[..., Any]] = {
        "attention": attention.forward,
        "attention_backward": attention.backward,
        "grouped_rows": grouped.rows,
        "grouped_sums": grouped.sums,
        "paged_attention": paged.attend,
    }
    function = functions[request["name"]]
    call = tuning.Call(tuned, request["options"], bool(request["is_padded"]))
    inputs, results = (
        [jax.ShapeDtypeStruct(shape, _DTYPES[dtype]) for dtype, shape in request[part]]
        for part in ("inputs", "results")
    )
    with stablehlo.tracing_for(CHIPS[chip], False):
        traced = jax.jit(lambda *arrays: function(call, *arrays), keep_unused=True).trace(*inputs)
        if [(x.shape, x.dtype) for x in traced.out_info] != [(x.shape, x.dtype) for x in results]:
            raise TypeError(f"its results are {traced.out_info}, and not {results}")
        is_interpreted = bool(request["is_interpreted"])
        platform = "cpu" if is_interpreted else "tpu"
        text = stablehlo.lower_traced(traced, platform, is_interpreted, tuned.vmem_bytes)
    return text.replace(SYMBOL, request["symbol"])


def _answer(line: bytes) -> tuple[int, str]:
    try:
        text = write(json.loads(line))
    except Exception as error:
        return _ERROR, f"{type(error).__name__}: {error}"
    return (_NONE, "") if text is None else (_KERNEL, text)


def serve() -> None:
    # An inherited descriptor could keep the chip claimed, and so could JAX.
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))
    # These are for the user's own JAX code. Here they could change a kernel, stop JAX, load a
    # plugin or name a cache in a bucket.
    for name in [name for name in os.environ if name.startswith(("JAX_", "XLA_", "PJRT_"))]:
        del os.environ[name]
    os.environ["JAX_PLATFORMS"] = "cpu"
    with socket.socket(fileno=0) as core, core.makefile("rb") as requests:
        for line in requests:
            kind, text = _answer(line)
            encoded = text.encode(errors="replace")
            core.sendall(struct.pack("II", kind, len(encoded)) + encoded)
