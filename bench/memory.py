"""The peak memory of each op with its gradients, beside that of PyTorch's CPU. Linux only."""

import argparse
import ctypes
import gc
import re
import sys
import warnings
from pathlib import Path

import torch

from bench.memory_cases import CASES, Case, Indices
from torch_tpu import tpu
from torch_tpu._reports._recompiles import RecompileWarning

ALLOWED_RATIO = 3
M_MMAP_THRESHOLD = -3  # of glibc's mallopt
COMPILER_MIB = 64  # what compiling a program takes, whatever its sizes


def resident_mib(field: str) -> int:
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+)", status)[0]) // 1024


def make_inputs(case: Case, dtype: torch.dtype) -> list[torch.Tensor]:
    return [
        torch.randint(each.bound, each.shape)
        if isinstance(each, Indices)
        else torch.randn(each).to(dtype)
        for each in case.inputs
    ]


def peak_mib(case: Case, inputs: list[torch.Tensor], device: str) -> int:
    """How far resident memory rises, from before the inputs are copied to the device."""
    gc.collect()
    tpu.empty_cache()
    Path("/proc/self/clear_refs").write_text("5")  # starts the peak anew
    before = resident_mib("VmRSS")
    copies = [x.to(device, copy=True).requires_grad_(x.is_floating_point()) for x in inputs]
    result = case.function(*copies)
    if result.requires_grad:
        result.backward(result.detach())
    tpu.synchronize()
    return resident_mib("VmHWM") - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="?", default="", help="a pattern for the ops' names")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    options = parser.parse_args()
    torch.manual_seed(0)
    warnings.simplefilter("ignore", RecompileWarning)
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 20)  # so that freed arrays leave the count
    for device in ("cpu", "tpu"):
        peak_mib(CASES["mv"], [torch.ones(2, 2), torch.ones(2)], device)
    print(f"{'op':28}{'CPU MiB':>9}{'ours':>9}{'ratio':>8}")
    too_large = []
    for name in filter(re.compile(options.ops).search, CASES):
        inputs = make_inputs(CASES[name], getattr(torch, options.dtype))
        try:
            theirs = peak_mib(CASES[name], inputs, "cpu")
        except NotImplementedError:  # for this dtype
            continue
        ours = peak_mib(CASES[name], inputs, "tpu")
        print(f"{name:28}{theirs:9}{ours:9}{ours / max(theirs, 1):8.1f}", flush=True)
        if ours > ALLOWED_RATIO * theirs + COMPILER_MIB:
            too_large.append(name)
    if too_large:
        sys.exit(f"Over {ALLOWED_RATIO} times the CPU's: {'; '.join(too_large)}")


if __name__ == "__main__":
    main()
