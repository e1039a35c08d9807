"""Factorisations and solves beside PyTorch's CPU, in processor time. Pin it to one core."""

import argparse
import os
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, linalg

SHAPES = ["64x64", "256x256", "1024x1024", "2048x2048", "64x64x64", "4096x256", "256x4096"]
BUDGET = 0.3  # seconds of repeats for each figure


def plain(x: Tensor) -> list[Tensor]:
    return [x]


def with_right_side(x: Tensor) -> list[Tensor]:
    return [x, x[..., :16].clone()]


def positive(x: Tensor) -> list[Tensor]:
    return [x @ x.mH / x.shape[-1] + torch.eye(x.shape[-1])]


def triangular(x: Tensor) -> list[Tensor]:
    return [linalg.cholesky(*positive(x)).contiguous(), x]


# What to time, how to make its arguments from noise, and whether the matrix must be square.
CASES: dict[str, tuple[Callable[..., Any], Callable[[Tensor], list[Tensor]], bool]] = {
    "lu_factor": (linalg.lu_factor, plain, False),
    "solve": (linalg.solve, with_right_side, True),
    "inv": (linalg.inv, plain, True),
    "cholesky": (linalg.cholesky, positive, True),
    "triangular": (lambda a, b: linalg.solve_triangular(a, b, upper=False), triangular, True),
    "geqrf": (torch.geqrf, plain, False),
    "qr": (linalg.qr, plain, False),
    "lstsq": (linalg.lstsq, with_right_side, False),
    "lstsq_gels": (lambda a, b: linalg.lstsq(a, b, driver="gels"), with_right_side, False),
    "eigvalsh": (linalg.eigvalsh, positive, True),
    "eigh": (linalg.eigh, positive, True),
    "svdvals": (linalg.svdvals, plain, False),
    "svd": (lambda x: linalg.svd(x, full_matrices=False), plain, False),
}


def measure(compute: Callable[..., Any], inputs: list[Tensor]) -> tuple[float, float]:
    """Milliseconds for the first call, and for the best of the later ones."""

    def call() -> float:
        start = time.process_time()
        results = compute(*inputs)
        torch.accelerator.synchronize()
        del results  # held until now, or nothing would be computed
        return 1e3 * (time.process_time() - start)

    first, later = call(), [call()]
    while sum(later) < 1e3 * BUDGET and len(later) < 50:
        later.append(call())
    return first, min(later)


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.linalg", description=__doc__)
    parser.add_argument("--ops", nargs="*", choices=CASES, default=list(CASES))
    parser.add_argument("--shapes", nargs="*", default=SHAPES, help="[BATCHx]ROWSxCOLUMNS")
    parser.add_argument("--dtype", default="float32")
    options = parser.parse_args()
    os.environ.setdefault("TORCH_TPU_BOUNDS", "off")  # or one shape would run padded for another
    warnings.filterwarnings("ignore", "a loop keeps compiling")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print("op                shape   first ms         ms     CPU ms   ratio")
    for name in options.ops:
        compute, prepare, needs_square = CASES[name]
        for text in options.shapes:
            shape = [int(size) for size in text.split("x")]
            if needs_square and shape[-1] != shape[-2]:
                continue
            inputs = prepare(torch.randn(shape, dtype=getattr(torch, options.dtype)))
            first, ours = measure(compute, [x.to("tpu") for x in inputs])
            theirs = measure(compute, inputs)[1]
            row = f"{first:11.0f}{ours:11.2f}{theirs:11.2f}{ours / theirs:8.1f}"
            print(f"{name:11}{text:>12}{row}", flush=True)


if __name__ == "__main__":
    main()
