"""Trains a decoder with FSDP2, and with tensor parallelism if the row has it."""

import contextlib
import functools
import json
import sys
from collections.abc import Callable
from typing import Any

import torch
from kernel import DTYPES, unfused_attention  # type: ignore[import-not-found]
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard, parallel
from torch.nn import functional
from torch.utils import checkpoint

row = json.loads(sys.argv[1])
width, depth, length = row["hidden"], row["head_dim"], row["seq"]
tensor_ranks = int(row["parallelism"].partition("tp")[2] or 1)
batch = row["batch_per_device"] * tensor_ranks
recomputed: Callable[..., Any] = functools.partial(checkpoint.checkpoint, use_reentrant=False)


def in_float8(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    scale = x.abs().amax().float() / torch.finfo(dtype).max
    return (x / scale).to(dtype), scale


def float8_product(left: tuple[Tensor, Tensor], right: Tensor, scale: Tensor) -> Tensor:
    return torch._scaled_mm(
        left[0], right.T.contiguous().T, left[1], scale, None, None, torch.bfloat16
    )


class Float8Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor) -> Tensor:
        inputs, weights = (in_float8(each, torch.float8_e4m3fn) for each in (x, weight))
        context.save_for_backward(*inputs, *weights)
        return float8_product(inputs, weights[0].T, weights[1])

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> tuple[Tensor, Tensor]:
        x, x_scale, weight, weight_scale = context.saved_tensors
        grad, scale = in_float8(grads[0], torch.float8_e5m2)
        of_weight = float8_product((grad.T.contiguous(), scale), x, x_scale)
        return float8_product((grad, scale), weight, weight_scale), of_weight


class Linear(nn.Linear):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, bias=False)

    def forward(self, input: Tensor) -> Tensor:
        if row["compute_dtype"] != "fp8":
            return super().forward(input)
        product: Tensor = Float8Product.apply(input.flatten(0, 1), self.weight)  # type: ignore[no-untyped-call]
        return product.unflatten(0, input.shape[:2])  # type: ignore[no-any-return]


def in_heads(x: Tensor) -> Tensor:
    return x.view(*x.shape[:2], -1, depth).transpose(1, 2)


def rotated(x: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cosines + torch.cat([-second, first], -1) * sines


def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    mixed: Tensor
    if row["attention"] == "xla":
        mixed = unfused_attention(query, key, value, is_causal=True)
    else:
        mixed = functional.scaled_dot_product_attention(
            query, key, value, is_causal=True, enable_gqa=True
        )
    return mixed.transpose(1, 2).flatten(2)


class LlamaLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first_norm, self.second_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        norm = nn.RMSNorm if row["model"].startswith("qwen3") else nn.Identity
        self.query_norm, self.key_norm = norm(depth), norm(depth)
        self.query, self.out = (
            Linear(width, row["heads"] * depth),
            Linear(row["heads"] * depth, width),
        )
        self.key, self.value = (Linear(width, row["kv_heads"] * depth) for _ in range(2))
        self.gate, self.up = (Linear(width, row["ffn"]) for _ in range(2))
        self.down = Linear(row["ffn"], width)

    def project(self, x: Tensor, *rotation: Tensor) -> tuple[Tensor, ...]:
        x = self.first_norm(x)
        query, key = self.query_norm(in_heads(self.query(x))), self.key_norm(in_heads(self.key(x)))
        return rotated(query, *rotation), rotated(key, *rotation), in_heads(self.value(x))

    def finish(self, x: Tensor, mixed: Tensor) -> Tensor:
        x = x + self.out(mixed)
        normed = self.second_norm(x)
        return x + self.down(functional.silu(self.gate(normed)) * self.up(normed))  # type: ignore[no-any-return]

    def whole(self, x: Tensor, *rotation: Tensor) -> Tensor:
        return self.finish(x, attend(*self.project(x, *rotation)))

    def forward(self, x: Tensor, *rotation: Tensor) -> Any:
        if row["remat"] == "graph_default":  # its published memory leaves room for everything
            return self.whole(x, *rotation)
        if "attention_out" in row.get("saved", ()):
            return recomputed(self.finish, x, attend(*recomputed(self.project, x, *rotation)))
        return recomputed(self.whole, x, *rotation)


class SideBySideLayer(nn.Module):
    """Early MaxText ran attention and the MLP on the same input."""

    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(width)
        self.inward = Linear(width, 3 * row["heads"] * depth + row["ffn"])
        self.outward = Linear(row["heads"] * depth + row["ffn"], width)

    def project(self, x: Tensor) -> Any:
        return self.inward(self.norm(x))

    def finish(self, x: Tensor, inner: Tensor) -> Any:
        sizes = [size // tensor_ranks for size in (*[row["heads"] * depth] * 3, row["ffn"])]
        *parts, hidden = inner.split_with_sizes(sizes, -1)
        return x + self.outward(torch.cat([attend(*map(in_heads, parts)), hidden.relu()], -1))

    def forward(self, x: Tensor, *_rotation: Tensor) -> Any:
        if row["remat"] == "keep_matmul_outputs":
            return recomputed(self.finish, x, recomputed(self.project, x))
        return recomputed(lambda x: self.finish(x, self.project(x)), x)


class Head(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.logits = nn.RMSNorm(width), nn.Linear(width, row["vocab"], bias=False)

    def loss(self, x: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(self.logits(x).flatten(0, 1).float(), labels.flatten())

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        parts = row.get("vocab_tiles", 8 if row.get("fused_loss") else 1)
        pairs = zip(self.norm(x).chunk(parts, 1), labels.chunk(parts, 1), strict=True)
        loss = self.loss if parts == 1 else functools.partial(recomputed, self.loss)
        return torch.stack([loss(*pair) for pair in pairs]).mean()


class Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(row["vocab"], width), Head()
        layer = LlamaLayer if row["mlp"] == "swiglu" else SideBySideLayer
        self.layers = nn.ModuleList(layer() for _ in range(row["layers"]))
        if row["tied_embeddings"]:
            self.head.logits.weight = self.embedding.weight

    def forward(self, tokens: Tensor, *rotation: Tensor) -> Any:
        tokens = tokens.chunk(tensor_ranks, 1)[0]  # between layers each rank has a part
        x = self.embedding(tokens)
        # save_on_cpu divides the step into many programs, so it is kept for when the layers'
        # inputs would take much of the device.
        is_large = row["layers"] * x.nbytes > 11 << 30 and "offloaded" in row
        with torch.autograd.graph.save_on_cpu() if is_large else contextlib.nullcontext():
            for layer in self.layers:
                x = layer(x, *rotation)
        return self.head(x, tokens)


mesh = init_device_mesh(
    "tpu", (row["devices"] // tensor_ranks, tensor_ranks), mesh_dim_names=("data", "tensor")
)
with torch.device("meta"):
    model = Decoder().to(DTYPES[row["param_dtype"]])
for layer in model.layers if tensor_ranks > 1 else ():
    styles = {
        "inward": parallel.ColwiseParallel(input_layouts=Shard(1)),
        "outward": parallel.RowwiseParallel(output_layouts=Shard(1)),
    }
    parallel.parallelize_module(layer, mesh["tensor"], styles)
policy = MixedPrecisionPolicy(torch.bfloat16, DTYPES[row.get("reduce_dtype", "bf16")])
ends = () if row["tied_embeddings"] else (model.embedding, model.head)
for part in (*model.layers, *ends, model):
    fully_shard(
        part,
        mesh=mesh["data"],
        mp_policy=policy,
        reshard_after_forward=row["parallelism"] != "zero2",
    )
if width >= 16384:  # a v6e has no room to gather the next layer as well
    for each in model.layers:
        each.set_modules_to_backward_prefetch([each])  # type: ignore[operator]
model.to_empty(device="tpu")
optimizer = torch.optim.AdamW(model.parameters(), foreach=tensor_ranks == 1)
rotation = torch.randn(2, length, depth).to("tpu", torch.bfloat16)
while True:
    model(torch.randint(row["vocab"], (batch, length)).to("tpu"), *rotation).backward()
    optimizer.step()
    optimizer.zero_grad()
