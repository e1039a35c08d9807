"""The least time that a step can take: its matmuls at the best rate that the device reaches on a
large one, or the bytes of its state at the device's bandwidth, whichever takes longer."""

import time
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from bench import models, workloads

MATMUL_SIZE = 1536
STREAMED_SHAPE = (1 << 16, 1 << 10)  # 256 MiB, far beyond any cache
# How often a step reads or writes each parameter's worth of weights and optimizer state.
PASSES = {None: 1, "sgd": 4, "adamw": 6}


def count_flops(workload: workloads.Workload) -> int:
    step = workloads.start(workload, "cpu")
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        step()
    return int(counter.get_total_flops())


def count_bytes(workload: workloads.Workload) -> int:
    model = workload.model
    if isinstance(model, models.Chain):
        return 2 * model.x.nbytes + model.y.nbytes
    # Inference reads just a few rows of a table, unless a Linear shares it.
    layers = (m for m in model.modules() if workload.optimizer or not isinstance(m, nn.Embedding))
    weights = {weight for layer in layers for weight in layer.parameters(recurse=False)}
    return PASSES[workload.optimizer] * sum(weight.nbytes for weight in weights)


def best_seconds(compute: Callable[[], Tensor]) -> float:
    def once() -> float:
        start = time.perf_counter()
        result = compute()
        torch.accelerator.synchronize(result.device)
        return time.perf_counter() - start

    return min(once() for _ in range(4))


def start(workload: workloads.Workload) -> Callable[[], float]:
    """Gives a function that measures the two rates afresh, and returns the floor in seconds."""
    flops, moved = count_flops(workload), count_bytes(workload)
    square = torch.rand(MATMUL_SIZE, MATMUL_SIZE).to("tpu")
    table = torch.ones(STREAMED_SHAPE).to("tpu")
    row = torch.ones(STREAMED_SHAPE[1]).to("tpu")

    def measure() -> float:
        per_flop = best_seconds(lambda: square @ square) / (2 * MATMUL_SIZE**3)
        per_read_byte = best_seconds(lambda: table @ row) / table.nbytes
        per_updated_byte = best_seconds(table.neg_) / (2 * table.nbytes)
        return max(flops * per_flop, moved * min(per_read_byte, per_updated_byte))

    return measure
