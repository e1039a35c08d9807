"""What the automatic memory savings gain and cost: see docs/memory.md. Linux only.

Each training run has a process of its own, and the strict plugin gives the device a limit.
"""

import argparse
import bisect
import concurrent.futures
import multiprocessing
import os
import statistics
import time
from pathlib import Path
from typing import NamedTuple

import torch

from bench import workloads
from bench.memory import resident_mib
from torch_tpu import _core, tpu
from torch_tpu._startup import _platform

STEPS, WARM_STEPS = 5, 2
WORDS, TOKENS = 50_000, (12, 500)
LIMIT_MIB, GROWTH = 400, 3


class Run(NamedTuple):
    losses: list[float]
    seconds: float  # of a steady step
    growth_mib: int  # of resident memory, during the steady steps


def train(device: str, steps: int, settings: dict[str, str], sizes: dict[str, int]) -> Run | None:
    """None if it runs out of memory."""
    os.environ.update(settings)
    workload = workloads.build("llama", **sizes)
    workload.model.float()
    step, losses, times, before = workloads.start(workload, device), [], [], 0
    for number in range(steps):
        if number == WARM_STEPS:
            tpu.empty_cache()
            Path("/proc/self/clear_refs").write_text("5")  # starts the peak anew
            before = resident_mib("VmRSS")
        start = time.perf_counter()
        try:
            losses.append(step())
        except torch.OutOfMemoryError:
            return None
        times.append(time.perf_counter() - start)
    seconds = statistics.median(times[WARM_STEPS:] or times)
    return Run(losses, seconds, resident_mib("VmHWM") - before)


def run(
    device: str, disabled: str = "", limit_mib: int = 0, steps: int = STEPS, **sizes: int
) -> Run | None:
    settings = {"TORCH_TPU_DISABLE": f"blocks,quick_compiles,{disabled}".rstrip(",")}
    if limit_mib:
        settings |= {
            "TORCH_TPU_PLUGIN": str(_core.LIBRARY_PATH.with_name("libstrict_plugin.so")),
            "STRICT_PLUGIN_INNER": str(_platform.cpu_plugin()),
            "STRICT_PLUGIN_MEMORY_BYTES": str(limit_mib << 20),
        }
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(train, device, steps, settings, sizes).result()


def difference(ours: Run, right: Run) -> float:
    return max(abs(x / y - 1) for x, y in zip(ours.losses, right.losses, strict=True))


def wide_loss() -> None:
    batch, length = TOKENS
    sizes = {"layers": 1, "width": 256, "vocabulary": WORDS, "batch": batch, "length": length}
    logits_mib = 4 * batch * length * WORDS / 2**20
    print(f"A Llama of one layer, {batch * length} tokens and {WORDS} words:")
    on_cpu = None
    for name, device, disabled in (
        ("PyTorch's CPU", "cpu", ""),
        ("whole logits", "tpu", "chunked_losses"),
        ("in chunks", "tpu", ""),
    ):
        found = run(device, disabled, **sizes)
        on_cpu = on_cpu or found
        assert found and on_cpu
        print(
            f"  {name:14}{found.seconds:6.2f} s a step, memory grows by "
            f"{found.growth_mib / logits_mib:.2f} logits, "
            f"losses within {difference(found, on_cpu):.0e}",
            flush=True,
        )


def recomputation() -> None:
    sizes = {"layers": 8, "width": 256, "vocabulary": 1024, "length": 128}
    largest = bisect.bisect(
        range(1, 32),
        False,
        key=lambda x: not run("tpu", "recompute", LIMIT_MIB, 2, batch=x, **sizes),
    )
    print(f"A Llama of 8 layers in {LIMIT_MIB} MiB:")
    plain = run("tpu", "recompute", LIMIT_MIB, batch=largest, **sizes)
    assert plain
    print(f"  batch {largest} is the largest without recomputation: {plain.seconds:.3f} s a step")
    batch = GROWTH * largest
    larger, on_cpu = (
        run("tpu", "", LIMIT_MIB, batch=batch, **sizes),
        run("cpu", "", 0, batch=batch, **sizes),
    )
    if not larger or not on_cpu:
        raise SystemExit(f"A batch of {batch} does not fit.")
    print(
        f"  batch {batch}: {larger.seconds / GROWTH / plain.seconds:.2f} times the time for each "
        f"example, losses within {difference(larger, on_cpu):.0e} of the CPU's"
    )


def main() -> None:
    parts = {"loss": wide_loss, "recompute": recomputation}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    for name in [only] if only else parts:
        parts[name]()


if __name__ == "__main__":
    main()
