"""A slice of the ops, with their gradients, against PyTorch's CPU. It favours what a TPU does in
its own way: 64-bit integers, passes of bfloat16, approximated functions, layouts and scatters."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from torchtpu._selftest import Checks, Finding

Function = Callable[[Tensor, Tensor], Tensor]

_SHAPE = (2, 4, 9, 130)  # fills no tile of 8 by 128
# The largest error that passes, as a share of the largest answer.
_TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 3e-2, torch.int64: 0.0}


def _positions(x: Tensor, count: int) -> Tensor:
    return (torch.arange(x.size(-1)) * 7 % count).to(x.device)


def _written_through_a_view(x: Tensor, y: Tensor) -> Tensor:
    x = x.clone()
    x.mT[..., 1::3, 2:5] += y.mT[..., :43, :3]
    return x


_OF_ANY_DTYPE: dict[str, Function] = {
    "arithmetic": lambda x, y: x * y - 3 * x.abs(),
    "where": lambda x, y: torch.where(x > y, x, y.flip(-1)),
    "sum": lambda x, y: x.sum((0, 3)),
    "cumsum": lambda x, y: x.cumsum(2),
    "amax": lambda x, y: x.amax(-1),
    "argmax": lambda x, y: x.argmax(-1),
    "sort": lambda x, y: x.sort(dim=-1, stable=True).values,
    "matmul": lambda x, y: x @ y.mT,
    "cat and pad": lambda x, y: functional.pad(torch.cat([x, y], 1), (1, 2)),
    "index": lambda x, y: x[..., _positions(x, 130)],
    "index_add": lambda x, y: x.index_add(3, _positions(x, 50), y),
    "mask": lambda x, y: x[y > 0],
    "view": _written_through_a_view,
}
_OF_INTEGERS: dict[str, Function] = {
    "division": lambda x, y: x // (y % 1000 + 1),
    "bits": lambda x, y: (x >> 7) ^ (y << 9),
}
_OF_FLOATS: dict[str, Function] = {
    "exp and log": lambda x, y: x.exp() / (1 + y.abs()).log1p(),
    "sin and tanh": lambda x, y: x.sin() + y.tanh(),
    "gelu and silu": lambda x, y: functional.gelu(x) * functional.silu(y),
    "softmax": lambda x, y: x.softmax(-1),
    "cross_entropy": lambda x, y: functional.cross_entropy(x[0, 0].mT, _positions(x, 9)),
    "layer_norm": lambda x, y: functional.layer_norm(x, [130], y[0, 0, 0], y[0, 0, 1]),
    "batch_norm": lambda x, y: functional.batch_norm(x, None, None, training=True),
    "conv2d": lambda x, y: functional.conv2d(x, y[..., :3, :3], stride=2, padding=1),
    "max_pool2d": lambda x, y: functional.max_pool2d(x, 3, 2, 1),
    "interpolate": lambda x, y: functional.interpolate(x, scale_factor=2, mode="bilinear"),
    "attention": lambda x, y: functional.scaled_dot_product_attention(x, y, y, is_causal=True),
}
_OF_FLOAT32: dict[str, Function] = {
    "fft": lambda x, y: torch.fft.rfft(x[..., :64]).abs(),
    "solve": lambda x, y: torch.linalg.solve(x @ x.mT, y[..., :2]),
}


def _outcomes(function: Function, dtype: torch.dtype, device: str) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    if not dtype.is_floating_point:
        x, y = torch.randint(-(1 << 40), 1 << 40, (2, *_SHAPE), generator=generator)
        return [function(x.to(device), y.to(device))]
    inputs = [
        torch.randn(_SHAPE, generator=generator).to(device, dtype).requires_grad_()
        for _ in range(2)
    ]
    result = function(*inputs)
    if result.requires_grad:
        result.backward(torch.randn(result.shape, generator=generator).to(device, dtype))
    return [result.detach(), *(x.grad for x in inputs if x.grad is not None)]


def _compare(function: Function, dtype: torch.dtype) -> Finding:
    """Gives the largest error."""
    errors = []
    pairs = zip(*(_outcomes(function, dtype, place) for place in ("tpu", "cpu")), strict=True)
    for ours, expected in pairs:
        scale = float(expected.abs().max()) if expected.is_floating_point() else 0
        torch.testing.assert_close(ours.cpu(), expected, rtol=0, atol=_TOLERANCES[dtype] * scale)
        errors.append(float((ours.cpu() - expected).abs().max()) / (scale or 1))
    return {"error": max(errors)}


def checks() -> Checks:
    tables = {
        torch.float32: _OF_ANY_DTYPE | _OF_FLOATS | _OF_FLOAT32,
        torch.bfloat16: _OF_ANY_DTYPE | _OF_FLOATS,
        torch.int64: _OF_ANY_DTYPE | _OF_INTEGERS,
    }
    return {
        f"{name} in {dtype}": functools.partial(_compare, function, dtype)
        for dtype, table in tables.items()
        for name, function in table.items()
    }
