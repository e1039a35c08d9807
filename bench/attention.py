"""Causal attention's plain form in the TPU compiler's figures beside JAX's, and FlexAttention's
gain from a window on this machine."""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import flex_attention as flex

from torch_tpu import export
from torch_tpu._ops import _jax
from torch_tpu.tpu.programs import Estimate, compile_text_for

HEADS, DEPTH = 8, 128
TOKENS = 8192  # in a batch, unless one sequence is longer
LONGEST_FOR_JAX = 8192  # it builds the whole score matrix
FLEX_LENGTH, WINDOW = 4096, 256


class BothPasses(nn.Module):
    """The ops that scaled_dot_product_attention and its backward pass dispatch to."""

    def forward(self, query: Tensor, key: Tensor, value: Tensor, grad: Tensor) -> Any:
        aten = torch.ops.aten
        out, logsumexp = aten._scaled_dot_product_flash_attention_for_cpu(
            query, key, value, 0.0, True
        )
        return out, *aten._scaled_dot_product_flash_attention_for_cpu_backward(
            grad, query, key, value, out, logsumexp, 0.0, True
        )


def ours(batch: int, length: int, target: str) -> Estimate:
    inputs = [torch.empty(batch, HEADS, length, DEPTH, dtype=torch.bfloat16) for _ in range(4)]
    return export.export(torch.export.export(BothPasses(), tuple(inputs))).compile_for(target)


def in_jax(batch: int, length: int, target: str) -> Estimate:
    _jax.keep_on_cpu()
    import jax

    def both_passes(query: Any, key: Any, value: Any, grad: Any) -> Any:
        out, pull_back = jax.vjp(
            lambda *inputs: jax.nn.dot_product_attention(*inputs, is_causal=True), query, key, value
        )
        return out, *pull_back(grad)

    shape = jax.ShapeDtypeStruct((batch, length, HEADS, DEPTH), "bfloat16")
    lowered = jax.jit(both_passes).trace(*[shape] * 4).lower(lowering_platforms=("tpu",))
    return compile_text_for(lowered.as_text(), target)


def compare(length: int, target: str) -> None:
    batch = max(1, TOKENS // length)
    line = f"{batch:5}{length:8}"
    for make in (ours, in_jax)[: 1 + (length <= LONGEST_FOR_JAX)]:
        figures = make(batch, length, target)
        line += f"{figures.estimated_cycles or 0:14,.0f}{(figures.peak_bytes or 0) >> 20:9}"
    print(line, flush=True)


def flex_step(mask: flex.BlockMask | None) -> Callable[[], float]:
    query, key, value = (
        x.to("tpu").requires_grad_() for x in torch.randn(3, 1, 4, FLEX_LENGTH, 64)
    )

    def step() -> float:
        start = time.perf_counter()
        flex.flex_attention(query, key, value, block_mask=mask).sum().backward()
        torch.accelerator.synchronize()
        return time.perf_counter() - start

    return step


def time_window() -> None:
    mask = flex.create_block_mask(
        lambda b, h, q, k: (q >= k) & (q - k < WINDOW), None, None, FLEX_LENGTH, FLEX_LENGTH, "tpu"
    )
    steps = flex_step(None), flex_step(mask)
    rounds = [[step() for step in steps] for _ in range(7)][2:]
    full, windowed = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"FlexAttention at {FLEX_LENGTH}, forward and backward, on this machine: {full:.3f} s in "
        f"full, {windowed:.3f} s with a window of {WINDOW}: {full / windowed:.1f} times as fast"
    )


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.attention", description=__doc__)
    parser.add_argument("--lengths", nargs="*", type=int, default=[512, 1024, 2048, 4096, 32768])
    parser.add_argument("--target", default="v6e-1")
    parser.add_argument("--no-flex", action="store_true")
    options = parser.parse_args()
    print(f"The compiler's estimates for {options.target}, not measurements.")
    print("batch  length    our cycles      MiB  JAX's cycles      MiB")
    for length in options.lengths:
        compare(length, options.target)
    if not options.no_flex:
        time_window()


if __name__ == "__main__":
    main()
