"""A fixed set of small jobs, which between them meet each way of cutting, splitting and padding.

python -m tests.replay.jobs NAME runs one, and prints its counts.
"""

import json
import sys

import torch
from torch import nn

from bench import workloads
from tests.quick_compiles import use_quick_compiles


def benchmark(name, wrap=lambda function: function, **sizes):
    def run():
        step = workloads.start(workloads.build(name, **sizes), "tpu", wrap)
        for _ in range(3):
            step()

    return run


def train(lengths, forward=lambda model, x: model(x), passes=1):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.GELU()) for _ in range(4))).to("tpu")
    optimizer = torch.optim.AdamW(model.parameters())
    for length in lengths:
        for _ in range(passes):
            forward(model, torch.ones(length, 8).to("tpu")).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def fourier_transform_in_a_step():
    train(range(20, 26), lambda model, x: torch.fft.rfft(model(x), dim=0).abs())


def differing_steps():
    def repeat(model, x):
        for _ in range(len(x)):
            x = model(x)
        return x

    train(range(2, 9), repeat)


def long_loop():
    x = torch.ones(4).to("tpu")
    for _ in range(600):
        x = (x + 1).sin()
    x.cpu()


@torch.no_grad()
def deep_inference():
    x = torch.ones(4).to("tpu")
    for weight in [torch.ones(4).to("tpu") for _ in range(600)]:
        x = x * weight
    x.cpu()


def strict_mode():
    with torch.tpu.set_eager_mode("strict"):
        benchmark("mlp")()


JOBS = {
    "mlp": benchmark("mlp"),
    "transformer": benchmark("transformer", layers=1, width=64, batch=2, length=16),
    "compiled": benchmark("mlp", lambda model: torch.compile(model, backend="tpu")),
    "cnn": benchmark("cnn", batch=2),
    "llama": benchmark("llama", layers=1, width=256, vocabulary=64, length=16),
    "decode": benchmark("decode", layers=1),
    "varying_lengths": lambda: train([9, 12, 15, 30, 11]),
    "accumulation": lambda: train([4, 4], passes=3),
    **{
        job.__name__: job
        for job in (
            fourier_transform_in_a_step,
            differing_steps,
            long_loop,
            deep_inference,
            strict_mode,
        )
    },
}


if __name__ == "__main__":
    use_quick_compiles()
    torch.tpu.reset_stats()
    JOBS[sys.argv[1]]()
    torch.tpu.synchronize()
    counts = {name: torch.tpu.stats()[name] for name in ("ops", "launches", "compiles", "cuts")}
    print(json.dumps(counts, indent=1))
