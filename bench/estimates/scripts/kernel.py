"""One product, copy, attention or collective, over and over. The argument is a row, as JSON."""

import json
import math
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional

Row = dict[str, Any]
DTYPES = {"bf16": torch.bfloat16, "f32": torch.float32}


def ready(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, dtype=dtype, device="tpu")


def matmul(row: Row) -> Callable[[], object]:
    left, right = ready(row["m"], row["k"]), ready(row["k"], row["n"])
    return lambda: left @ right


def grouped_matmul(row: Row) -> Callable[[], object]:
    rows, groups = row["m"], row["groups"]
    left, right = ready(rows, row["k"]), ready(groups, row["k"], row["n"])
    ends = torch.arange(1, groups + 1, dtype=torch.int32, device="tpu") * (rows // groups)
    return lambda: torch._grouped_mm(left, right, ends)


def copy(row: Row) -> Callable[[], object]:
    """A clone shares its value here, so a negation stands for the copy."""
    return ready(row["size_bytes"] // 2048, 1024).neg


def unfused_attention(query: Tensor, key: Tensor, value: Tensor, is_causal: bool) -> Tensor:
    """With the scores in float32, as in JAX."""
    batch, key_heads, length, depth = key.shape
    queries = query.reshape(batch * key_heads, -1, depth)
    keys = key.flatten(0, 1).mT
    # The product that gives float32 has no gradient.
    scores = queries @ keys if query.requires_grad else torch.bmm(queries, keys, torch.float32)
    scores = scores.float() * depth**-0.5
    if is_causal:
        positions = torch.arange(length, device=query.device)
        hidden = positions[:, None] < positions
        scores = scores.unflatten(1, (-1, length)).masked_fill(hidden, -math.inf).flatten(1, 2)
    return torch.bmm(scores.softmax(-1).to(value.dtype), value.flatten(0, 1)).view(query.shape)


def attention(row: Row) -> Callable[[], object]:
    heads = row["heads"], row["kv_heads"], row["kv_heads"]
    query, key, value = inputs = [
        ready(row["batch"], x, row["seq"], row["head_dim"]) for x in heads
    ]
    if row["impl"] == "xla":
        return lambda: unfused_attention(query, key, value, row["causal"])

    def forward() -> Tensor:
        return functional.scaled_dot_product_attention(
            query, key, value, is_causal=row["causal"], enable_gqa=True
        )

    if row["direction"] == "forward":
        return forward
    for each in inputs:
        each.requires_grad_()
    out, grad = forward(), ready(*query.shape)
    return lambda: torch.autograd.grad(out, inputs, grad, retain_graph=True)


def collective(row: Row) -> Callable[[], object]:
    dist.init_process_group("tpu_dist")
    size, dtype = row["group_size"], DTYPES[row["dtype"]]
    # A tpu7x row's groups take one core of each chip, and one between slices a chip of each.
    ranks = torch.arange(row["devices"])
    is_spread = row["chip"] == "tpu7x" or "slices" in row
    members = ranks.view(size, -1).T if is_spread else ranks.view(-1, size)
    group, _ = dist.new_subgroups_by_enumeration(members.tolist())
    mine = ready(row["input_bytes"] // dtype.itemsize // 1024, 1024, dtype=dtype)

    def run() -> Tensor:
        if row["op"] == "all_reduce":
            dist.all_reduce(mine, group=group)
            return mine
        whole = mine.new_empty(size * len(mine), 1024)
        dist.all_gather_into_tensor(whole, mine, group)
        return whole

    return run


class Step(nn.Module):
    """`check` takes each call of a module that has weights for a step."""

    def __init__(self, work: Callable[[], object]) -> None:
        super().__init__()
        self.work, self.weight = work, nn.Parameter(torch.zeros(()))

    def forward(self) -> object:
        return self.work()


if __name__ == "__main__":
    row = json.loads(sys.argv[1])
    kinds = (matmul, grouped_matmul, copy, attention, collective)
    step = Step({each.__name__: each for each in kinds}[row["kind"]](row))
    while True:
        step()
