"""The programs that are timed: plain PyTorch that names no back end."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

Step = Callable[[], float]
Wrap = Callable[[Callable[..., Tensor]], Callable[..., Tensor]]

CHAINED_ADDS = 1000


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.projection = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        parts = self.qkv(self.attention_norm(x)).chunk(3, dim=-1)
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.projection(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self, vocabulary: int, length: int, width: int, heads: int, layers: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Parameter(0.02 * torch.randn(length, width))
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocabulary))

    def forward(self, ids: Tensor) -> Tensor:
        logits: Tensor = self.head(self.blocks(self.tokens(ids) + self.positions))
        return logits.flatten(0, 1)


def training(model: nn.Module, inputs: Tensor, targets: Tensor, device: str, wrap: Wrap) -> Step:
    """AdamW and cross entropy, moving the batch and reading the loss on every step."""
    model.to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    compute_loss = wrap(lambda x, y: functional.cross_entropy(model(x), y))

    def step() -> float:
        optimizer.zero_grad()
        loss = compute_loss(inputs.to(device), targets.to(device))
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def adds(device: str, wrap: Wrap) -> Step:
    first, increment = torch.randn(16).to(device), torch.rand(16).to(device)

    @wrap
    def chain(x: Tensor, y: Tensor) -> Tensor:
        for _ in range(CHAINED_ADDS):
            x = x + y
        return x

    return lambda: chain(first, increment).cpu()[0].item()


def mlp(device: str, wrap: Wrap) -> Step:
    model = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 2))
    return training(model, torch.randn(64, 20), torch.randint(2, (64,)), device, wrap)


def transformer(device: str, wrap: Wrap) -> Step:
    model = Transformer(vocabulary=1024, length=128, width=256, heads=4, layers=4)
    ids = torch.randint(1024, (8, 129))
    return training(model, ids[:, :-1].contiguous(), ids[:, 1:].flatten(), device, wrap)


def cnn(device: str, wrap: Wrap) -> Step:
    def stage(inputs: int, outputs: int) -> nn.Module:
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())

    model = nn.Sequential(
        *(stage(3, 16), stage(16, 16), nn.MaxPool2d(2), stage(16, 32), stage(32, 32)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)),
    )
    return training(model, torch.randn(32, 3, 32, 32), torch.randint(10, (32,)), device, wrap)


WORKLOADS = {workload.__name__: workload for workload in (adds, mlp, transformer, cnn)}


def prepare(name: str, device: str, wrap: Wrap = lambda function: function) -> Step:
    """The same weights and data on every device. `wrap` is where torch.compile goes."""
    torch.manual_seed(0)
    return WORKLOADS[name](device, wrap)
