"""Trains one of FLUX's blocks, whose image and text streams share their attention."""

import json
import sys

import torch
from torch import Tensor, nn
from torch.nn import functional

row = json.loads(sys.argv[1])
width, heads, depth = row["hidden"], row["heads"], row["head_dim"]


class Stream(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.modulation = nn.Linear(width, 6 * width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.query_norm, self.key_norm = nn.RMSNorm(depth), nn.RMSNorm(depth)
        inner = row["mlp_ratio"] * width
        self.mlp = nn.Sequential(nn.Linear(width, inner), nn.GELU("tanh"), nn.Linear(inner, width))

    def before(self, x: Tensor, shift: Tensor, scale: Tensor) -> tuple[Tensor, ...]:
        x = functional.layer_norm(x, (width,)) * (1 + scale) + shift
        query, key, value = self.qkv(x).unflatten(-1, (3, heads, depth)).permute(2, 0, 3, 1, 4)
        return self.query_norm(query), self.key_norm(key), value

    def after(self, x: Tensor, mixed: Tensor, controls: tuple[Tensor, ...]) -> Tensor:
        gate, shift, scale, second_gate = controls
        x = x + gate * self.out(mixed)
        result = self.mlp(functional.layer_norm(x, (width,)) * (1 + scale) + shift)
        return torch.addcmul(x, second_gate, result)


def rotated(x: Tensor, angles: Tensor) -> Tensor:
    first, second = x.float().chunk(2, -1)
    return (x * angles.cos() + torch.cat([-second, first], -1) * angles.sin()).to(x.dtype)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.text, self.image = Stream(), Stream()

    def forward(self, text: Tensor, image: Tensor, condition: Tensor, angles: Tensor) -> Tensor:
        streams = (self.text, text), (self.image, image)
        controls = [each.modulation(functional.silu(condition)).chunk(6, -1) for each, _ in streams]
        parts = [each.before(x, *own[:2]) for (each, x), own in zip(streams, controls, strict=True)]
        query, key, value = (torch.cat(pair, 2) for pair in zip(*parts, strict=True))
        mixed = functional.scaled_dot_product_attention(
            rotated(query, angles), rotated(key, angles), value
        )
        halves = mixed.transpose(1, 2).flatten(2).split([row["txt_seq"], row["img_seq"]], 1)
        results = (
            each.after(x, half, own[2:])
            for (each, x), half, own in zip(streams, halves, controls, strict=True)
        )
        return torch.stack([each.float().square().mean() for each in results]).sum()


model = Block().to("tpu", torch.bfloat16)
optimizer = torch.optim.AdamW(model.parameters())
lengths = row["txt_seq"], row["img_seq"], 1
inputs = [torch.randn(row["batch"], x, width, device="tpu").bfloat16() for x in lengths]
angles = torch.randn(row["seq"], depth, device="tpu")
while True:
    model(*inputs, angles).backward()
    optimizer.step()
    optimizer.zero_grad()
