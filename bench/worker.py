"""Runs one workload on one back end, and answers each line of input with a line of JSON.

It also runs in the peer's environment, where `torch_tpu` is Google's package.
"""

import contextlib
import functools
import json
import os
import resource
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

from bench import workloads

CHECKED_STEPS = 4
ROUND_SECONDS = 0.25
FEWEST_STEPS_A_ROUND = 3


def start_ours(mode: str) -> Callable[[], int]:
    from torch_tpu import tpu

    tpu.set_eager_mode("fused" if mode == "compiled" else mode)
    return lambda: tpu.stats()["compiles"]


def start_google(mode: str, for_the_run: contextlib.ExitStack) -> Callable[[], int]:
    """On a machine with no TPU, a set-up that its makers do not support."""
    import importlib

    from torch.nn.attention import SDPBackend, sdpa_kernel

    hardware: Any = importlib.import_module("torch_tpu._internal.utils.hardware")
    hardware.get_tpu_device_count = lambda: 1
    importlib.import_module("torch_tpu._loader").load()
    for_the_run.enter_context(sdpa_kernel(SDPBackend.MATH))  # its default is for TPUs only
    tpu: Any = torch.get_device_module("tpu")
    tpu.eager_mode = tpu.EagerMode.DEFER_NEVER if mode == "strict" else tpu.EagerMode.DEFER_AND_FUSE
    count: Callable[[], int] = tpu._get_cache_misses
    return count


def timed(step: workloads.Step) -> tuple[float, float]:
    start = time.perf_counter()
    loss = step()
    return time.perf_counter() - start, loss


def time_round(step: workloads.Step) -> float:
    times: list[float] = []
    end = time.perf_counter() + ROUND_SECONDS
    while len(times) < FEWEST_STEPS_A_ROUND or time.perf_counter() < end:
        times.append(timed(step)[0])
    return statistics.median(times)


def serve(workload: str, back_end: str, mode: str, answer_descriptor: str) -> None:
    def answer(**fields: object) -> None:
        os.write(int(answer_descriptor), f"{json.dumps(fields)}\n".encode())

    with contextlib.ExitStack() as for_the_run:
        count_programs: Callable[[], int] = int
        if back_end != "cpu":
            count_programs = (
                start_ours(mode) if back_end == "ours" else start_google(mode, for_the_run)
            )
        device = "cpu" if back_end == "cpu" else "tpu"
        if mode == "compiled":
            step = workloads.prepare(
                workload, device, functools.partial(torch.compile, backend="tpu")
            )
        else:
            step = workloads.prepare(workload, device)
        times, losses = zip(*(timed(step) for _ in range(CHECKED_STEPS)), strict=True)
        answer(first_seconds=times[0], first_three_seconds=sum(times[:3]), losses=losses)
        for _ in sys.stdin:
            seconds = time_round(step)
            peak_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            answer(seconds=seconds, programs=count_programs(), peak_bytes=peak_bytes)


if __name__ == "__main__":
    serve(*sys.argv[1:])
