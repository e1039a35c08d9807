"""Measured times. On a TPU each step's stands beside the cost model's estimate, which `torchtpu
check` relies on."""

import functools
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

from torch_tpu import tpu
from torchtpu._selftest import Checks, Finding

_TIMED_SECONDS = 1.0
_TARGETS = {
    "TPU v4": "v4-8",
    "TPU v5 lite": "v5e-1",
    "TPU v5e": "v5e-1",
    "TPU v5": "v5p-8",
    "TPU v5p": "v5p-8",
    "TPU v6 lite": "v6e-1",
    "TPU v6e": "v6e-1",
    "TPU7x": "tpu7x-2",
}


def _scale() -> int:
    """The CPU plugin gets less to do."""
    return 1 if tpu.platform() == "cpu" else 8


def _timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    _held = work()
    tpu.synchronize()
    return time.perf_counter() - start


def _measure(work: Callable[[], object]) -> Finding:
    first, times = _timed(work), [_timed(work)]
    while len(times) < 4 or sum(times[1:]) < _TIMED_SECONDS:
        times.append(_timed(work))
    seconds = statistics.median(times[1:])
    return {
        "first_seconds": first,
        "seconds": seconds,
        "summary": f"{1e3 * seconds:.3f} ms on {tpu.platform()}",
    }


def _launch() -> Finding:
    x = torch.ones(8).to("tpu")
    return _measure(x.neg_)


def _transfer() -> Finding:
    x = torch.ones(4096, 4096)
    return _measure(lambda: x.to("tpu").cpu()) | {"bytes": 2 * x.nbytes}


def _matmul() -> Finding:
    x = torch.rand(1024 * _scale(), 1024 * _scale()).to("tpu", torch.bfloat16)
    return _measure(lambda: x @ x) | {"flops": 2 * len(x) ** 3}


def _transformer() -> tuple[nn.Module, Tensor]:
    width = 128 * _scale()
    layer = nn.TransformerEncoderLayer(width, width // 64, 4 * width, 0, batch_first=True)
    return nn.TransformerEncoder(layer, 2), torch.randn(8, 64 * _scale(), width)


def _cnn() -> tuple[nn.Module, Tensor]:
    width = 16 * _scale()
    layers = [nn.Conv2d(3, width, 3), nn.BatchNorm2d(width), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Conv2d(width, width, 3)), torch.randn(16 * _scale(), 3, 32, 32)


def _training_step(build: Callable[[], tuple[nn.Module, Tensor]], mode: str) -> Finding:
    model, inputs = build()
    model, inputs = model.to("tpu"), inputs.to("tpu")
    optimizer = torch.optim.AdamW(model.parameters())

    def step() -> None:
        model(inputs).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    with tpu.set_eager_mode(mode), tpu.precision(tpu.Precision.DEFAULT), tpu.full_compiles():
        finding = _measure(step)
        with tpu.capture() as programs:
            step()
    finding["launches"] = len(programs)
    if mode == "fused" and (target := _TARGETS.get(tpu.get_device_name())):
        finding["estimated_seconds"] = [each.estimate(target).least_seconds for each in programs]
    return finding


def checks() -> Checks:
    steps = {
        f"{name} step, {mode}": functools.partial(_training_step, build, mode)
        for name, build in (("transformer", _transformer), ("cnn", _cnn))
        for mode in ("fused", "strict")
    }
    return {
        "a launch and its wait": _launch,
        "64 MiB there and back": _transfer,
        "bfloat16 matmul": _matmul,
        **steps,
    }
