"""Times one workload on one back end, and writes the figures to a JSON file."""

import functools
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from bench import worker, workloads

ROUNDS = 5
# A step with a larger batch would time the bus, so such a batch stays on the device.
MAX_UPLOADED_BYTES = 16 << 20

# Every contender uses TF32 on a GPU, and bfloat16 on a TPU: by PyTorch's name, then by JAX's.
PRECISIONS = {
    "cpu": ("highest", "highest"),
    "cuda": ("high", "tensorfloat32"),
    "tpu": ("medium", "bfloat16"),
}


class Started(NamedTuple):
    step: workloads.Step
    wait: Callable[[], object]
    facts: Callable[[], dict[str, Any]]


def keeps_its_batch(workload: workloads.Workload) -> bool:
    return sum(tensor.nbytes for tensor in workload.batch) > MAX_UPLOADED_BYTES


def start_in_torch(
    workload: workloads.Workload, device: str, compiler: str | None
) -> workloads.Step:
    if keeps_its_batch(workload):
        workload.batch = tuple(tensor.to(device) for tensor in workload.batch)
    if not compiler:
        return workloads.start(workload, device)
    return workloads.start(workload, device, functools.partial(torch.compile, backend=compiler))


def start_stock(workload: workloads.Workload, device: str, mode: str) -> Started:
    # XLA times its choices of convolution too.
    torch.backends.cudnn.benchmark = True
    step = start_in_torch(workload, device, "inductor" if mode == "inductor" else None)
    if device == "cpu":
        return Started(step, lambda: None, dict)
    return Started(
        step, torch.cuda.synchronize, lambda: {"device_bytes": torch.cuda.max_memory_allocated()}
    )


def start_ours(workload: workloads.Workload, mode: str) -> Started:
    from torch_tpu import tpu

    tpu.set_eager_mode("fused" if mode == "compiled" else mode)
    step = start_in_torch(workload, "tpu", "tpu" if mode == "compiled" else None)
    return Started(step, tpu.synchronize, lambda: {"programs": tpu.stats()["compiles"]})


def start_twin(name: str, workload: workloads.Workload, platform: str) -> Started:
    os.environ["BENCH_JAX_PLATFORM"] = platform
    from bench import twins

    jax = sys.modules["jax"]  # the twins had to import it first
    jax.config.update("jax_default_matmul_precision", PRECISIONS[platform][1])
    twin = twins.build(name, workload)
    if keeps_its_batch(workload):
        twin.batch = jax.device_put(twin.batch)

    def facts() -> dict[str, Any]:
        memory = jax.devices()[0].memory_stats() or {}
        return {"device_bytes": memory.get("peak_bytes_in_use")}

    return Started(twin.step, lambda: jax.block_until_ready(twin.state), facts)


def time_round(started: Started) -> float:
    """Seconds a step. What a step leaves running after its loss is read is waited for too."""
    steps, start = 0, time.perf_counter()
    while steps < worker.MIN_STEPS_A_ROUND or time.perf_counter() < start + worker.ROUND_SECONDS:
        started.step()
        steps += 1
    started.wait()
    return (time.perf_counter() - start) / steps


def measure(name: str, contender: str, platform: str, sizes: dict[str, int]) -> dict[str, Any]:
    torch.set_float32_matmul_precision(PRECISIONS[platform][0])  # cuDNN's default is TF32 already
    workload = workloads.build(name, **sizes)
    back_end, mode = contender.split(":")
    if back_end == "ours":
        started = start_ours(workload, mode)
    elif back_end == "jax":
        started = start_twin(name, workload, platform)
    else:
        started = start_stock(workload, back_end, mode)
    checked = [worker.timed(started.step) for _ in range(worker.CHECKED_STEPS)]
    if back_end == "ours":
        worker.skip_to_steady_programs(started.step)
    started.wait()
    rounds = [time_round(started) for _ in range(ROUNDS)]
    return {
        "first_seconds": checked[0][0],
        "losses": [loss for _, loss in checked],
        "rounds": rounds,
        "seconds": statistics.median(rounds),
        **started.facts(),
    }


if __name__ == "__main__":
    job, path = sys.argv[1:]
    with worker.for_the_run:
        Path(path).write_text(json.dumps(measure(**json.loads(job))))
