"""One rank of a server that decodes a token for each sequence, with tensor parallelism. For a row
that was measured with vLLM, the step is the one that our plugin for vLLM runs."""

import json
import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn import functional

from torchtpu._serving import attention, sampling, steps
from torchtpu._serving.batches import Batch, Limits, Piece

row = json.loads(sys.argv[1])
ranks, width, depth = row["tp"], row["hidden"], row["head_dim"]
batch = row["batch"] // row.get("dp", 1)
context = row.get("context") or row["input_len"] + row["output_len"] // 2
heads, key_heads = row["heads"] // ranks, max(1, row["kv_heads"] // ranks)
stored = torch.int8 if row["param_dtype"] == "int8" else torch.bfloat16
is_paged, page = row["framework"] == "vLLM", 16
pages = -(-context // page)  # of each sequence
group = init_device_mesh("tpu", (row["devices"] // ranks, ranks)).get_group(1)


class Linear(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, inputs, dtype=stored), requires_grad=False)
        self.scales = nn.Parameter(torch.empty(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight.to(x.dtype)) * self.scales


def summed(x: Tensor) -> Tensor:
    dist.all_reduce(x, group=group)
    return x


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first_norm, self.second_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.qkv, self.out = (
            Linear(width, (heads + 2 * key_heads) * depth),
            Linear(heads * depth, width),
        )
        self.inward, self.down = (
            Linear(width, 2 * row["ffn"] // ranks),
            Linear(row["ffn"] // ranks, width),
        )
        self.cache: Any = (
            attention.Cache.create(1 + batch * pages, page, key_heads, depth, stored)
            if is_paged
            else [torch.empty(batch, key_heads, context, depth, dtype=stored) for _ in range(2)]
        )

    def attend(self, parts: tuple[Tensor, ...], place: Tensor | Batch) -> Tensor:
        if isinstance(place, Batch):
            query, key, value = parts
            scoring = attention.Scoring(depth**-0.5)
            return attention.attend(query, key, value, self.cache, place, scoring)
        query, *new = (x[:, :, None] for x in parts)
        key, value = (
            cache.index_copy_(2, place, each.to(stored)).to(query.dtype)
            for cache, each in zip(self.cache, new, strict=True)
        )
        return functional.scaled_dot_product_attention(query, key, value, enable_gqa=True)

    def forward(self, x: Tensor, place: Tensor | Batch) -> Tensor:
        parts = self.qkv(self.first_norm(x)).view(batch, -1, depth)
        mixed = self.attend(parts.split([heads, key_heads, key_heads], 1), place)
        x = x + summed(self.out(mixed.flatten(1)))
        gate, up = self.inward(self.second_norm(x)).chunk(2, -1)
        return x + summed(self.down(functional.silu(gate) * up))


class Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(row["vocab"] // ranks, width)
        self.layers = nn.ModuleList(Layer() for _ in range(row["layers"]))
        self.head = Linear(width, row["vocab"] // ranks)

    def states_of(self, tokens: Tensor, place: Tensor | Batch) -> Tensor:
        x = summed(self.embedding(tokens))
        for layer in self.layers:
            x = layer(x, place)
        return x

    def logits_of(self, x: Tensor) -> Tensor:
        logits = x.new_empty(ranks * batch, row["vocab"] // ranks)
        dist.all_gather_into_tensor(logits, self.head(x), group)
        return logits.view(ranks, batch, -1).transpose(0, 1).flatten(1)

    def forward(self, tokens: Tensor, position: Tensor) -> Tensor:
        return self.logits_of(self.states_of(tokens, position)).argmax(1)


class Served(Decoder):
    def __init__(self) -> None:
        super().__init__()
        self.stepper = steps.Stepper(
            Limits(row["max_batched_tokens"], batch, context, page),
            lambda given: self.states_of(given.tokens, given),
            self.logits_of,
            self,
            [layer.cache for layer in self.layers if isinstance(layer, Layer)],
        )

    def forward(self, tokens: Tensor, position: Tensor) -> Tensor:
        firsts = range(1, batch * pages, pages)
        pieces = [Piece([0], context - 1, range(first, first + pages)) for first in firsts]
        logits = self.stepper.head_of(self.stepper.states_of(pieces).wanted, batch)
        return sampling.choose(logits, [sampling.Settings()] * batch)


torch.set_default_dtype(torch.bfloat16)
with torch.device("tpu"):
    model, position = Served() if is_paged else Decoder(), torch.tensor([context - 1])
    tokens = torch.zeros(batch, dtype=torch.int64)
with torch.no_grad():
    while True:
        tokens = model(tokens, position)
