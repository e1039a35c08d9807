"""Causal attention on a TPU by the cost model, as the tuned kernel and in its plain form, and
FlexAttention's gain from a window on this machine."""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
from torch.nn import functional
from torch.nn.attention import flex_attention as flex

from torch_tpu import _core, tpu
from torch_tpu.tpu import programs

HEADS, DEPTH = 8, 128
TOKENS = 8192  # in a batch, unless one sequence is longer
FLEX_LENGTH, WINDOW = 4096, 256


def both_passes(batch: int, length: int) -> list[tpu.Program]:
    shape = batch, HEADS, length, DEPTH
    query, key, value, grad = (
        torch.zeros(shape).bfloat16().to("tpu").requires_grad_() for _ in range(4)
    )
    with tpu.full_compiles(), tpu.capture() as captured:
        out = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        _held = torch.autograd.grad(out, (query, key, value), grad)
    return captured


def compare(length: int, target: str) -> None:
    batch = max(1, TOKENS // length)
    line, (program,) = f"{batch:5}{length:8}", both_passes(batch, length)
    for switched_off in ((), ("kernels",)):
        with programs.without(*switched_off):
            figures = program.estimate(target)
        line += f"{1e3 * (figures.least_seconds or 0):14.2f}{(figures.peak_bytes or 0) >> 20:9}"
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
    if not options.no_flex:
        time_window()
    tpu.init()
    _core.check("tt_drop_data")  # only the programs are wanted
    _core.set_bounding("off")
    print(f"The cost model's estimates for {options.target}, not measurements.")
    print("batch  length     tuned, ms      MiB     plain, ms      MiB")
    for length in options.lengths:
        compare(length, options.target)


if __name__ == "__main__":
    main()
