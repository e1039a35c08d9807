"""Estimates each workload's steady step on a TPU. The figures are not measurements, and they repeat
exactly. With --compiler they are libtpu's, and then each workload's JAX twin has some too."""

import argparse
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
from torch_tpu.tpu.programs import Estimate, Program, compile_text_for

TARGETS = ("v5e-1", "v6e-1")
MODES = ("jax", "fused", "compiled", "strict")
JAX_PRECISIONS = {"medium": "default", "high": "high", "highest": "highest"}
WARM_UP_STEPS = 2


@dataclasses.dataclass
class Launches:
    programs: list[Program] | list[str]  # a JAX twin has only its text
    held_bytes: int = 0  # the most that the device held between two of them


def capture_step(workload: workloads.Workload, mode: str) -> Launches:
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
    # The peak counts tensors that a fused step never makes.
    held = tpu.max_memory_reserved() if mode == "strict" else tpu.memory_reserved()
    return Launches(programs, held - held_before)


def launches_of(name: str, mode: str, **sizes: int) -> Launches:
    workload = workloads.build(name, **sizes)
    if mode != "jax":
        return capture_step(workload, mode)
    from bench import twins

    precision = JAX_PRECISIONS[torch.get_float32_matmul_precision()]
    return Launches([twins.build(name, workload).stablehlo_for_tpu(precision)])


def compiled(text: str, target: str, cache: Path | None) -> Estimate:
    if not cache:
        return compile_text_for(text, target)
    key = f"{importlib.metadata.version('libtpu')} {target} {text}"
    path = cache / hashlib.sha256(key.encode()).hexdigest()
    if not path.exists():
        cache.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(dataclasses.asdict(compile_text_for(text, target))))
    return Estimate(**json.loads(path.read_text()))


def by_compiler(launches: Launches, target: str, cache: Path | None = None) -> list[Estimate]:
    texts = [x if isinstance(x, str) else x.stablehlo(target) for x in launches.programs]
    figures = {text: compiled(text, target, cache) for text in dict.fromkeys(texts)}
    return [figures[text] for text in texts]


def by_cost_model(launches: Launches, target: str) -> list[Estimate]:
    return [x.estimate(target) for x in launches.programs if isinstance(x, Program)]


def score(launches: Launches, estimates: list[Estimate]) -> dict[str, float]:
    """The cycles leave out unpriced launches, and the time between launches: both flatter
    Strict."""
    cycles = sum(each.estimated_cycles or 0 for each in estimates)
    unpriced = sum(each.estimated_cycles is None for each in estimates)
    peak = max([launches.held_bytes, *(each.peak_bytes or 0 for each in estimates)])
    return {
        "cycles": cycles or math.nan,
        "peak_bytes": peak,
        "launches": len(estimates),
        "unpriced": unpriced,
    }


def report(name: str, target: str, scores: saved.Results) -> None:
    first, twin = next(iter(scores.items()))
    heading = f"cycles{'x ' + first:>9}  peak MiB{'x ' + first:>9}  launches  unpriced"
    print(f"\n{name + ' on ' + target:<22}{heading}")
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
    parser.add_argument("--modes", nargs="+", choices=MODES)
    parser.add_argument("--compiler", action="store_true", help="ask libtpu, not the cost model")
    parser.add_argument("--precision", choices=JAX_PRECISIONS, default="medium")
    parser.add_argument("--cache", type=Path, help="keep the compiler's figures in this folder")
    parser.add_argument("--save", type=Path, help="add the figures to this JSON file")
    options = parser.parse_args()
    modes = options.modes or MODES[not options.compiler :]
    if "jax" in modes and not options.compiler:
        parser.error("the cost model prices only our own programs, so jax needs --compiler")
    estimator = "compiler" if options.compiler else "cost model"
    estimate = (
        functools.partial(by_compiler, cache=options.cache) if options.compiler else by_cost_model
    )
    torch.set_float32_matmul_precision(options.precision)
    tpu.init()
    _core.check("tt_drop_data")  # only the programs are wanted
    print(f"The {estimator}'s estimates for one steady step, not measurements.")
    for name in options.workloads:
        steps = {mode: launches_of(name, mode) for mode in modes}
        for target in options.targets:
            scores = {mode: score(step, estimate(step, target)) for mode, step in steps.items()}
            report(name, target, scores)
            if options.save:
                key = f"{name} on {target}" + ", by the cost model" * (not options.compiler)
                saved.add(options.save, key, scores)
    return 0


if __name__ == "__main__":
    sys.exit(main())
