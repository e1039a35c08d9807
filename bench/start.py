"""The first step of a new process, with and without what the disk cache can hold."""

import os
import statistics
import subprocess
import sys
import tempfile
import time

import torch
from torch import nn

from bench import workloads

RUNS = 3


def unseen_mlp() -> workloads.Workload:
    layers = nn.Linear(784, 200), nn.ReLU(), nn.Linear(200, 90), nn.ReLU(), nn.Linear(90, 10)
    return workloads.classifying(nn.Sequential(*layers), torch.randn(96, 784), 10, "adamw")


def print_first_step(name: str) -> None:
    step = workloads.start(unseen_mlp() if name == "mlp" else workloads.build(name), "tpu")
    start = time.perf_counter()
    step()
    print(time.perf_counter() - start)


def run(arguments: list[str], **variables: str) -> str:
    environment = os.environ | {f"TORCH_TPU_{name}": value for name, value in variables.items()}
    command = [sys.executable, "-m", *arguments]
    return subprocess.run(
        command, env=environment, check=True, stdout=subprocess.PIPE
    ).stdout.decode()


def first_step(name: str, **variables: str) -> float:
    return statistics.median(float(run(["bench.start", name], **variables)) for _ in range(RUNS))


def report(title: str, cold: float, warm: float) -> None:
    print(f"{title}: {cold:.3f} s without, {warm:.3f} s with, {cold / warm:.1f} times as fast")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        run(["bench.start", "transformer"], CACHE_DIR=folder)
        cold, warm = (first_step("transformer", CACHE_DIR=place) for place in ("off", folder))
        report("The transformer in Fused, and its cached program", cold, warm)
    with tempfile.TemporaryDirectory() as folder:
        run(["torchtpu", "precompile"], CACHE_DIR=folder)
        cold = first_step("mlp", CACHE_DIR="off", EAGER_MODE="strict")
        warm = float(
            run(["bench.start", "mlp"], CACHE_DIR=folder, EAGER_MODE="strict", BOUNDS="stock")
        )
        report("A new MLP in Strict, and the stock library", cold, warm)


if __name__ == "__main__":
    print_first_step(sys.argv[1]) if sys.argv[1:] else main()
