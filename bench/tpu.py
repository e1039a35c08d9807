"""Compiles each workload's steady step for a TPU, beside its JAX twin, and prints the TPU
compiler's estimates. They are not measurements, and they repeat exactly."""

import argparse
import collections
import dataclasses
import functools
import gc
import hashlib
import importlib.metadata
import json
import math
import sys
from pathlib import Path

import torch

from bench import saved, workloads
from torch_tpu import _core, tpu
from torch_tpu.tpu.programs import Estimate, compile_text_for

TARGETS = ("v5e-1", "v6e-1")
MODES = ("jax", "fused", "compiled", "strict")
JAX_PRECISIONS = {"medium": "default", "high": "high", "highest": "highest"}
WARM_UP_STEPS = 2


@dataclasses.dataclass
class Launches:
    texts: list[str]
    held_bytes: int = 0  # the most that the device held between two of them


def capture_step(workload: workloads.Workload, mode: str, target: str) -> Launches:
    torch.compiler.reset()
    gc.collect()
    compiling = functools.partial(torch.compile, backend="tpu", disable=mode != "compiled")
    with tpu.set_eager_mode("strict" if mode == "strict" else "fused"), tpu.full_compiles():
        held_before = tpu.memory_reserved()
        step = workloads.start(workload, "tpu", compiling)
        for _ in range(WARM_UP_STEPS):
            step()
        tpu.reset_peak_memory_stats()
        with tpu.capture() as programs:
            step()
    texts = [program.stablehlo(target) for program in programs]
    # The peak counts tensors that a fused step never makes.
    held = tpu.max_memory_reserved() if mode == "strict" else tpu.memory_reserved()
    return Launches(texts, held - held_before)


def launches_of(name: str, mode: str, target: str, **sizes: int) -> Launches:
    workload = workloads.build(name, **sizes)
    if mode != "jax":
        return capture_step(workload, mode, target)
    from bench import twins

    precision = JAX_PRECISIONS[torch.get_float32_matmul_precision()]
    return Launches([twins.build(name, workload).stablehlo_for_tpu(precision)])


def estimate(text: str, target: str, cache: Path | None) -> Estimate:
    if not cache:
        return compile_text_for(text, target)
    key = f"{importlib.metadata.version('libtpu')} {target} {text}"
    path = cache / hashlib.sha256(key.encode()).hexdigest()
    if not path.exists():
        cache.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(dataclasses.asdict(compile_text_for(text, target))))
    return Estimate(**json.loads(path.read_text()))


def score(launches: Launches, target: str, cache: Path | None = None) -> dict[str, float]:
    """The cycles leave out unpriced launches, and the time between launches: both flatter
    Strict."""
    cycles, unpriced, peak = 0.0, 0, float(launches.held_bytes)
    for text, count in collections.Counter(launches.texts).items():
        figures = estimate(text, target, cache)
        cycles += count * (figures.estimated_cycles or 0)
        unpriced += count * (figures.estimated_cycles is None)
        peak = max(figures.peak_bytes or math.nan, peak)
    return {
        "cycles": cycles or math.nan,
        "peak_bytes": peak,
        "launches": len(launches.texts),
        "unpriced": unpriced,
    }


def report(name: str, target: str, scores: saved.Results) -> None:
    print(f"\n{name + ' on ' + target:<22}cycles    x JAX  peak MiB    x JAX  launches  unpriced")
    twin = scores.get("jax", collections.defaultdict(lambda: math.nan))
    for mode, figures in scores.items():
        cycles, peak = figures["cycles"], figures["peak_bytes"]
        line = (
            f"{mode:<10}{cycles:18,.0f}{cycles / twin['cycles']:9.2f}"
            f"{peak / 2**20:10.2f}{peak / twin['peak_bytes']:9.2f}{figures['launches']:10}"
            f"{figures['unpriced']:10}"
        )
        print(line.replace("    nan", "unknown"), flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.tpu", description=__doc__)
    names = list(workloads.WORKLOADS)
    parser.add_argument("--workloads", nargs="+", choices=names, default=names)
    parser.add_argument("--targets", nargs="+", default=TARGETS)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--precision", choices=JAX_PRECISIONS, default="medium")
    parser.add_argument("--cache", type=Path, help="keep each program's estimate in this folder")
    parser.add_argument("--save", type=Path, help="add the figures to this JSON file")
    options = parser.parse_args()
    torch.set_float32_matmul_precision(options.precision)
    tpu.init()
    _core.check("tt_drop_data")  # only the programs are wanted
    print("The TPU compiler's estimates for one steady step, not measurements.")
    for name in options.workloads:
        for target in options.targets:
            scores = {
                mode: score(launches_of(name, mode, target), target, options.cache)
                for mode in options.modes
            }
            report(name, target, scores)
            if options.save:
                saved.add(options.save, f"{name} on {target}", scores)
    return 0


if __name__ == "__main__":
    sys.exit(main())
