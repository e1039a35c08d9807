"""bitsandbytes. For a device that it does not know it has kernels in plain PyTorch, but they read
from the device in each 8-bit layer, widen int8 products, count on subnormal numbers, and leave out
the 8-bit optimizers."""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_own_ops = torch.library.Library("torchtpu", "FRAGMENT")
_own_ops.define(
    "decode_blocks(Tensor codes, Tensor table, Tensor scales, int bits, int block, int[] shape, "
    "ScalarType dtype) -> Tensor"
)
_kernels = torch.library.Library("bitsandbytes", "IMPL")


@functools.cache
def _table(quant_type: str) -> Tensor:
    library = importlib.import_module("bitsandbytes.functional")
    with torch.inference_mode(False):
        table: Tensor = library.get_4bit_type(quant_type, device="cpu")
    return table


@functools.cache
def _table_on(device: torch.device, quant_type: str) -> Tensor:
    with torch.inference_mode(False):
        return _table(quant_type).to(device)


def _encode(x: Tensor, ascending: Tensor, block: int) -> tuple[Tensor, Tensor]:
    """Gives each element's nearest place in the table, in whole blocks, and each block's scale."""
    blocks = functional.pad(x.flatten().float(), (0, -x.numel() % block)).view(-1, block)
    scales = blocks.abs().amax(1)
    # The device flushes a smaller floor to zero, and a block of zeros would then be NaN.
    inverses = scales.clamp(min=torch.finfo(torch.float32).tiny).reciprocal()
    borders = (ascending[1:] + ascending[:-1]) / 2
    return torch.bucketize(blocks * inverses[:, None], borders, out_int32=True).flatten(), scales


def quantize_blockwise(x: Tensor, table: Tensor, block: int) -> tuple[Tensor, Tensor]:
    places, scales = _encode(x, table, block)
    return places[: x.numel()].to(torch.uint8).view(x.shape), scales


def quantize_4bit(
    x: Tensor, block: int, quant_type: str, storage: torch.dtype
) -> tuple[Tensor, Tensor]:
    ascending, order = (each.to(x.device) for each in _table(quant_type).sort(stable=True))
    places, scales = _encode(x, ascending, block)
    pairs = order.to(torch.uint8)[places].view(-1, 2)[: (x.numel() + 1) // 2]
    packed = functional.pad(pairs[:, 0] << 4 | pairs[:, 1], (0, -len(pairs) % storage.itemsize))
    return packed.view(storage).unsqueeze(1), scales


def dequantize_blockwise(
    codes: Tensor, scales: Tensor, table: Tensor, block: int, dtype: torch.dtype
) -> Any:
    return torch.ops.torchtpu.decode_blocks(codes, table, scales, 8, block, codes.shape, dtype)


def dequantize_4bit(
    packed: Tensor,
    scales: Tensor,
    block: int,
    quant_type: str,
    shape: Sequence[int],
    dtype: torch.dtype,
) -> Any:
    codes, table = packed.flatten().view(torch.uint8), _table_on(packed.device, quant_type)
    return torch.ops.torchtpu.decode_blocks(codes, table, scales, 4, block, shape, dtype)


def int8_linear_matmul(x: Tensor, weight: Tensor) -> Tensor:
    product = torch._int_mm(x.reshape(-1, x.size(-1)), weight.t())
    return product.reshape(*x.shape[:-1], len(weight))


def _into_last(kernel: Callable[..., Tensor]) -> Callable[..., None]:
    def write(*arguments: Any) -> None:
        out = arguments[-1]
        out.copy_(kernel(*arguments[:-1]).view(out.shape))

    return write


def register_kernels(on_cpu: Any) -> None:
    """Its optimizers for the CPU are plain PyTorch, and so serve the device too."""
    with_out_forms = (dequantize_blockwise, dequantize_4bit, int8_linear_matmul)
    kernels: dict[str, Any] = {
        **{each.__name__: each for each in (quantize_blockwise, quantize_4bit, *with_out_forms)},
        **{f"{each.__name__}.out": _into_last(each) for each in with_out_forms},
        **{
            name: getattr(on_cpu, f"_{name}_cpu", None)
            for name in ("optimizer_update_32bit", "optimizer_update_8bit_blockwise")
        },
    }
    for name, kernel in kernels.items():
        if kernel:
            _kernels.impl(name, kernel, "PrivateUse1")


def _with_outliers(x: Tensor, bias: Tensor | None, state: Any) -> Any:
    """LLM.int8(), with a mask in place of the list of columns that hold an outlier."""
    ops, rows = torch.ops.bitsandbytes, x.reshape(-1, x.size(-1))
    halves = rows.half()
    is_outlier = halves.abs() >= state.threshold
    is_kept_wide = is_outlier.any(0)
    codes, scales, _ = ops.int8_vectorwise_quant(halves.masked_fill(is_outlier, 0))
    codes = codes.masked_fill(is_kept_wide, 0)
    result = ops.int8_scaled_mm(codes, state.CB, scales, state.SCB, bias, x.dtype)
    weight = ops.int8_vectorwise_dequant(state.CB, state.SCB).to(x.dtype)
    result = result.addmm(rows.masked_fill(~is_kept_wide, 0), weight.t())
    return result.reshape(*x.shape[:-1], len(weight))


def keep_8bit_shapes_static(module: Any) -> None:
    """Training takes the path that the library takes on a CPU, which has no outliers."""
    if not hasattr(module, "MatMul8bitFp"):
        return
    by_lists, by_widening = module.MatMul8bitLt.apply, module.MatMul8bitFp

    class ByMask(by_widening):  # type: ignore[misc, valid-type]
        @staticmethod
        def forward(context: Any, x: Tensor, _weight: Any, _out: Any, bias: Any, state: Any) -> Any:
            context.state, context.A, context.dtype_A = state, None, x.dtype
            context.grad_shape, context.dtype_bias = x.shape, getattr(bias, "dtype", None)
            return _with_outliers(x, bias, state)

    def apply(x: Tensor, weight: Any, out: Any = None, bias: Any = None, state: Any = None) -> Any:
        path = by_lists
        if x.device.type == "tpu" and x.numel() and state is not None:
            if state.is_training:
                path = by_widening.apply
            elif state.threshold > 0 and state.CB is not None and not state.has_fp16_weights:
                path = ByMask.apply
        return path(x, weight, out, bias, state)

    module.MatMul8bitLt.apply = staticmethod(apply)
