"""The host's time for a steady training step of 64 layers, beside what PyTorch itself spends.

That is the same step on our device with a core that does nothing: see idle_core.c. It still has
the bridge, which makes the tensors that any kernel would have to return. PyTorch's CPU is timed
too, on tensors so small that its kernels have next to nothing to do. Only the calling thread is
timed, so the device's own work is left out.
"""

import ctypes
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from bench import models, workloads
from torch_tpu import _core, tpu

LAYERS, WIDTH, ROUNDS = 64, 8, 60
PASS, LISTEN, IDLE = range(3)


def prepare(device: str) -> workloads.Step:
    torch.manual_seed(0)
    sizes = dict.fromkeys(("hidden_size", "intermediate_size", "vocab_size"), WIDTH)
    model = models.LanguageModel("llama", num_hidden_layers=LAYERS, num_attention_heads=2, **sizes)
    model, ids = model.to(device), torch.randint(WIDTH, (1, 2)).to(device)
    # The CPU's default would make a dozen calls for each weight, where ours makes one for all.
    optimizer = torch.optim.AdamW(model.parameters(), fused=device == "cpu" or None)

    def step() -> float:
        optimizer.zero_grad()
        loss = model(ids)
        loss.backward()
        optimizer.step()
        return float(loss.detach())

    return step


def timed(step: workloads.Step) -> float:
    start = time.thread_time()
    step()
    return time.thread_time() - start


def with_idle_core(step: workloads.Step, library: ctypes.CDLL) -> workloads.Step:
    def run_in(state: int) -> float:
        library.idle_core_set_state(state)
        loss = step()
        library.idle_core_set_state(PASS)
        return loss

    step()
    step()
    run_in(LISTEN)
    return lambda: run_in(IDLE)


def measure(library: ctypes.CDLL) -> None:
    library.idle_core_open(bytes(_core.LIBRARY_PATH))
    with tpu.full_compiles():
        steps = [prepare("tpu"), with_idle_core(prepare("tpu"), library), prepare("cpu")]
        rounds = [[timed(step) for step in steps] for _ in range(ROUNDS)]
    ours, *others = zip(*rounds, strict=True)
    print(f"ours {1e3 * statistics.median(ours):.1f} ms")
    for name, times in zip(("a core that does nothing", "PyTorch's CPU"), others, strict=True):
        ratio = statistics.median(a / b for a, b in zip(ours, times, strict=True))
        print(f"{name} {1e3 * statistics.median(times):.1f} ms, ratio {ratio:.2f}", flush=True)
    os._exit(0)  # the idle step's gradients must not be released


def main() -> None:
    if sys.argv[1:]:
        measure(ctypes.CDLL(sys.argv[1]))
    source = Path(__file__).with_name("idle_core.c")
    with tempfile.TemporaryDirectory() as folder:
        library, include = f"{folder}/idle_core.so", f"-I{source.parents[1] / 'include'}"
        subprocess.run(
            ["cc", "-O2", "-shared", "-fPIC", include, source, "-o", library], check=True
        )
        command = [sys.executable, "-m", "bench.host", library]
        subprocess.run(command, env=os.environ | {"LD_PRELOAD": library}, check=True)


if __name__ == "__main__":
    main()
