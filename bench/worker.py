"""Runs one workload on one back end, and answers each line of input with a line of JSON.

It also runs in the peers' environments, where `torch_tpu` is Google's package or is missing.
"""

import contextlib
import functools
import importlib
import json
import os
import resource
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench import workloads

CHECKED_STEPS = 4
ROUND_SECONDS = 0.25
MIN_STEPS_A_ROUND = 3

# A step, and a function that counts the programs compiled so far.
Started = tuple[workloads.Step, Callable[[], int]]

for_the_run = contextlib.ExitStack()


def start_on(device: str, name: str, compiler: str | None) -> workloads.Step:
    if not compiler:
        return workloads.prepare(name, device)
    return workloads.prepare(name, device, functools.partial(torch.compile, backend=compiler))


def start_cpu(name: str, mode: str) -> Started:
    return start_on("cpu", name, "inductor" if mode == "inductor" else None), int


def start_ours(name: str, mode: str) -> Started:
    from torch_tpu import tpu

    tpu.set_eager_mode("fused" if mode in ("compiled", "promoted") else mode)
    step = start_on("tpu", name, "tpu" if mode == "compiled" else None)
    return step, lambda: tpu.stats()["compiles"]


def open_google(mode: str) -> Any:
    """On a machine with no TPU, a set-up that its makers do not support."""
    hardware: Any = importlib.import_module("torch_tpu._internal.utils.hardware")
    hardware.get_tpu_device_count = lambda: 1
    importlib.import_module("torch_tpu._loader").load()
    for_the_run.enter_context(sdpa_kernel(SDPBackend.MATH))  # its default is for TPUs only
    tpu: Any = torch.get_device_module("tpu")
    tpu.eager_mode = tpu.EagerMode.DEFER_NEVER if mode == "strict" else tpu.EagerMode.DEFER_AND_FUSE
    return tpu


def start_google(name: str, mode: str) -> Started:
    tpu = open_google(mode)
    return start_on("tpu", name, "tpu" if mode == "compiled" else None), tpu._get_cache_misses


def start_xla(name: str, mode: str) -> Started:
    sync = importlib.import_module("torch_xla").sync
    metrics = importlib.import_module("torch_xla.debug.metrics")
    step = workloads.start(workloads.build(name), "xla", before_read=sync)
    return step, lambda: metrics.metric_data("CompileTime")[0]


def start_jax(name: str, mode: str) -> Started:
    from bench import twins

    return twins.build(name, workloads.build(name)).step, lambda: 1


STARTERS = {
    "cpu": start_cpu,
    "ours": start_ours,
    "google": start_google,
    "xla": start_xla,
    "jax": start_jax,
}


def skip_to_steady_programs(step: workloads.Step) -> None:
    """Gives our device at once the programs that it would earn in time."""
    from torch_tpu import _core, tpu

    for_the_run.enter_context(tpu.full_compiles())
    tpu.synchronize()
    _core.call("tt_clear_programs")
    for _ in range(MIN_STEPS_A_ROUND):
        step()


def wait_for_steady_programs(step: workloads.Step) -> int:
    """Returns how many steps that took."""
    from torch_tpu import tpu

    steps, before = CHECKED_STEPS, None
    while before != (count := tpu.stats()["provisional_launches"]):
        steps, before = steps + 1, count
        step()
    return steps


def timed(step: workloads.Step) -> tuple[float, float]:
    start = time.perf_counter()
    loss = step()
    return time.perf_counter() - start, loss


def time_round(step: workloads.Step) -> float:
    times: list[float] = []
    end = time.perf_counter() + ROUND_SECONDS
    while len(times) < MIN_STEPS_A_ROUND or time.perf_counter() < end:
        times.append(timed(step)[0])
    return statistics.median(times)


def serve(name: str, contender: str, answer_descriptor: str) -> None:
    def answer(**fields: object) -> None:
        os.write(int(answer_descriptor), f"{json.dumps(fields)}\n".encode())

    if contender == "floor":
        from bench import floors

        measure = floors.start(workloads.build(name))
        answer()
        for _ in sys.stdin:
            answer(seconds=measure())
        return
    back_end, mode = contender.split(":")
    step, count_programs = STARTERS[back_end](name, mode)
    times, losses = zip(*(timed(step) for _ in range(CHECKED_STEPS)), strict=True)
    earned = {}
    if mode == "promoted":
        earned = {"steps_to_promotion": wait_for_steady_programs(step)}
    elif back_end == "ours":
        skip_to_steady_programs(step)
    answer(first_seconds=times[0], first_three_seconds=sum(times[:3]), losses=losses, **earned)
    for _ in sys.stdin:
        seconds = time_round(step)
        peak_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        answer(seconds=seconds, programs=count_programs(), peak_bytes=peak_bytes)


if __name__ == "__main__":
    with for_the_run:
        serve(*sys.argv[1:])
