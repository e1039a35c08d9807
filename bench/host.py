"""The host's time for a steady training step of 64 layers, beside that of PyTorch's CPU.

The tensors are so small that the CPU's kernels have next to nothing to do. Only the calling
thread is timed, so the device's own work is left out.
"""

import statistics
import time

import torch

from bench import models, workloads
from torch_tpu import tpu

LAYERS, WIDTH, ROUNDS = 64, 8, 30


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


def main() -> None:
    with tpu.full_compiles():
        steps = [prepare(device) for device in ("tpu", "cpu")]
        rounds = [[timed(step) for step in steps] for _ in range(ROUNDS)]
    ours, theirs = (1e3 * statistics.median(times) for times in zip(*rounds, strict=True))
    ratio = statistics.median(first / second for first, second in rounds)
    print(f"ours {ours:.1f} ms, PyTorch's CPU {theirs:.1f} ms, ratio {ratio:.2f}")


if __name__ == "__main__":
    main()
