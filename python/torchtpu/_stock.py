"""The stock library: the kernels that small networks use under TORCH_TPU_BOUNDS=stock.

Each piece of work runs ops as a training step does, at one size for each bound of
core/engine/policy/stock.c. Sizes that are equal make another kernel than sizes that only share a
bound.
Run as a module with K and N, it does every Nth piece from the Kth, and prints a line for each.
"""

import functools
import itertools
import sys
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional

from torch_tpu import tpu

_SIZES = (100, 300, 600)
_DTYPES = (torch.float32, torch.bfloat16)
_ACTIVATIONS = (torch.relu, functional.gelu, functional.silu, torch.tanh, torch.sigmoid)


def _shapes(rank: int) -> Iterator[tuple[int, ...]]:
    """Each choice of bounds, with each choice of which sizes are equal."""
    seen = set()
    for shape in itertools.product(
        [size + 7 * i for size in _SIZES for i in range(rank)], repeat=rank
    ):
        kind = tuple((size // 100, shape.index(size)) for size in shape)
        if kind not in seen:
            seen.add(kind)
            yield shape


def _leaf(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.ones(shape, dtype=dtype).to("tpu").requires_grad_()


def _backward(result: Tensor) -> None:
    result.backward(torch.ones(result.shape, dtype=result.dtype).to("tpu"))


def _linear(dtype: torch.dtype, rows: int, inputs: int, outputs: int) -> nn.Module:
    layer = nn.Linear(inputs, outputs, dtype=dtype).to("tpu")
    _backward(layer(_leaf(dtype, rows, inputs)))
    return layer


def _activations(dtype: torch.dtype, rows: int, width: int) -> None:
    for activation in (*_ACTIVATIONS, functools.partial(functional.softmax, dim=1)):
        _backward(activation(_leaf(dtype, rows, width)))
    for combine in (torch.add, torch.mul):
        _backward(combine(_leaf(dtype, rows, width), _leaf(dtype, rows, width)))


def _losses(dtype: torch.dtype, rows: int, width: int) -> None:
    classes = torch.zeros(rows, dtype=torch.long).to("tpu")
    functional.cross_entropy(_leaf(dtype, rows, width), classes).backward()
    functional.mse_loss(_leaf(dtype, rows, width), _leaf(dtype, rows, width).detach()).backward()


def _optimizers(dtype: torch.dtype, inputs: int, outputs: int) -> None:
    for kind in (torch.optim.Adam, torch.optim.AdamW):
        kind(_linear(dtype, 2, inputs, outputs).parameters()).step()


def pieces() -> list[Callable[[], object]]:
    kinds: tuple[tuple[Callable[..., object], int], ...] = (
        (_linear, 3),
        (_activations, 2),
        (_losses, 2),
        (_optimizers, 2),
    )
    return [
        functools.partial(work, dtype, *shape)
        for dtype in _DTYPES
        for work, rank in kinds
        for shape in _shapes(rank)
        if work is not _optimizers or dtype is torch.float32
    ]


if __name__ == "__main__":
    first, step = map(int, sys.argv[1:])
    for piece in pieces()[first::step]:
        piece()
        tpu.synchronize()
        print(flush=True)
