"""Whole programs, written as users write them. Each takes a device and gives a few numbers.

`prepare` is given each model. It is `torch.compile` for the contenders that compile.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

Prepare = Callable[[Any], Any]
Job = Callable[[str, Prepare], list[float]]
JOBS: dict[str, Job] = {}


def job(function: Job) -> Job:
    JOBS[function.__name__] = function
    return function


class Layer(nn.Module):
    def __init__(self, width: int, window: int = 0) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.window = window

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norms[0](x)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        if self.window:
            mask = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device)
            mixed = functional.scaled_dot_product_attention(q, k, v, mask.tril().triu(-self.window))
        else:
            mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(self.norms[1](x))  # type: ignore[no-any-return]


def decoder(layers: int, width: int, words: int, window: int = 0) -> nn.Module:
    """With a window, every other layer attends only within it."""
    stack = (Layer(width, window * (i % 2)) for i in range(layers))
    return nn.Sequential(
        nn.Embedding(words, width), *stack, nn.LayerNorm(width), nn.Linear(width, words)
    )


def train(
    model: nn.Module, optimizer: torch.optim.Optimizer, loss_of: Callable[[int], Tensor], steps: int
) -> list[float]:
    losses = []
    for step in range(steps):
        optimizer.zero_grad()
        loss = loss_of(step)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    return losses[:3]


def train_on_words(
    model: nn.Module, run: Callable[[Tensor], Tensor], device: str, lengths: list[int]
) -> list[float]:
    def loss_of(step: int) -> Tensor:
        words = torch.randint(256, (8, lengths[step] + 1)).to(device)
        return functional.cross_entropy(run(words[:, :-1]).flatten(0, 1), words[:, 1:].flatten())

    return train(model, torch.optim.AdamW(model.parameters(), 1e-3), loss_of, len(lengths))


@job
def deep_decoder(device: str, prepare: Prepare) -> list[float]:
    model = decoder(48, 128, 256).to(device)
    return train_on_words(model, prepare(model), device, [32] * 10)


@job
def varying_lengths(device: str, prepare: Prepare) -> list[float]:
    model = decoder(6, 128, 256, window=8).to(device)
    return train_on_words(model, prepare(model), device, torch.randint(20, 64, (60,)).tolist())


@job
def translator(device: str, prepare: Prepare) -> list[float]:
    model = nn.Transformer(128, 4, 6, 6, 256, dropout=0, batch_first=True).to(device)
    run = prepare(model)

    def loss_of(_: int) -> Tensor:
        source, target = torch.randn(8, 24, 128).to(device), torch.randn(8, 20, 128).to(device)
        return functional.mse_loss(run(source, target), target)

    return train(model, torch.optim.Adam(model.parameters(), 1e-4), loss_of, 30)


@job
def classifier(device: str, prepare: Prepare) -> list[float]:
    stages = (
        nn.Sequential(nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU(), nn.MaxPool2d(2))
        for a, b in ((1, 16), (16, 32))
    )
    model = nn.Sequential(*stages, nn.Flatten(), nn.Linear(32 * 49, 10)).to(device)
    run = prepare(model)

    def loss_of(_: int) -> Tensor:
        images, labels = torch.randn(64, 1, 28, 28), torch.randint(10, (64,))
        return functional.cross_entropy(run(images.to(device)), labels.to(device))

    return train(model, torch.optim.SGD(model.parameters(), 0.01, momentum=0.9), loss_of, 200)


@job
def recurrent_cell(device: str, prepare: Prepare) -> list[float]:
    cell, head = nn.LSTMCell(1, 48), nn.Linear(48, 1)
    model = nn.ModuleList([cell, head]).to(device)
    run = prepare(cell)
    waves = torch.sin(torch.arange(300) / 10 + 6 * torch.rand(64, 1)).to(device)

    def loss_of(_: int) -> Tensor:
        state, outputs = None, []
        for point in waves[:, :-1].split(1, dim=1):
            state = run(point, state)
            outputs.append(head(state[0]))
        return functional.mse_loss(torch.cat(outputs, 1), waves[:, 1:])

    return train(model, torch.optim.Adam(model.parameters(), 1e-2), loss_of, 20)


@job
def ragged_names(device: str, prepare: Prepare) -> list[float]:
    cell, head = nn.GRUCell(32, 64), nn.Linear(64, 8)
    model = nn.ModuleList([cell, head]).to(device)
    run = prepare(cell)

    def loss_of(step: int) -> Tensor:
        state = None
        for letter in torch.randn(int(torch.randint(3, 30, ())), 1, 32).to(device):
            state = run(letter, state)
        return functional.cross_entropy(head(state), torch.tensor([step % 8]).to(device))

    return train(model, torch.optim.SGD(model.parameters(), 0.01), loss_of, 500)


@job
def experts(device: str, prepare: Prepare) -> list[float]:
    router = nn.Linear(128, 16)
    pool = [nn.Sequential(nn.Linear(128, 256), nn.SiLU(), nn.Linear(256, 128)) for _ in range(16)]
    model = nn.ModuleList([router, *pool]).to(device)
    runs = [prepare(expert) for expert in pool]

    def loss_of(_: int) -> Tensor:
        x = torch.randn(512, 128).to(device)
        weights, chosen = router(x).softmax(-1).topk(2)
        y = torch.zeros_like(x)
        for number, run in enumerate(runs):
            rows, places = torch.where(chosen == number)
            y = y.index_add(0, rows, run(x[rows]) * weights[rows, places, None])
        return functional.mse_loss(y, x)

    return train(model, torch.optim.AdamW(model.parameters(), 1e-3), loss_of, 60)


@job
def policy_gradient(device: str, prepare: Prepare) -> list[float]:
    model = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 2)).to(device)
    run = prepare(model)

    def loss_of(_: int) -> Tensor:
        state, terms = torch.randn(4), []
        for _step in range(int(torch.randint(10, 80, ()))):
            scores = run(state.to(device)).log_softmax(-1)
            action = int(torch.rand(()) < scores[1].exp().item())
            state = state.roll(1) * 0.9 + action - 0.5
            terms.append(scores[action] * float(state.abs().sum()))
        return torch.stack(terms).mean()

    return train(model, torch.optim.Adam(model.parameters(), 1e-3), loss_of, 100)


@job
def many_tensors(device: str, prepare: Prepare) -> list[float]:
    model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(1000))).to(device)

    def loss_of(_: int) -> Tensor:
        return torch.cat([each.flatten() for each in model.parameters()]).square().mean()

    return train(model, torch.optim.AdamW(model.parameters()), loss_of, 10)


@job
@torch.no_grad()
def sampler(device: str, prepare: Prepare) -> list[float]:
    """Has no cache, so every size grows with each word."""
    run = prepare(decoder(6, 192, 256).to(device))
    words = torch.zeros(1, 1, dtype=torch.long, device=device)
    for _ in range(300):
        words = torch.cat([words, run(words[:, -128:])[:, -1].argmax(-1, keepdim=True)], 1)
    return words[0, :8].tolist()


@job
def generate(device: str, prepare: Prepare) -> list[float]:
    import transformers

    sizes = {"vocab_size": 4096, "hidden_size": 384, "intermediate_size": 1024}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 2}
    settings = transformers.AutoConfig.for_model("llama", num_hidden_layers=24, **sizes, **heads)
    model = transformers.AutoModelForCausalLM.from_config(settings).to(device)
    model.forward = prepare(model.forward)
    words = model.generate(torch.randint(4096, (1, 40)).to(device), max_new_tokens=100)
    return words[0, 40:44].tolist()  # type: ignore[no-any-return]


@job
@torch.no_grad()
def denoiser(device: str, prepare: Prepare) -> list[float]:
    stages = (
        nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), nn.GroupNorm(8, 32), nn.SiLU())
        for _ in range(6)
    )
    run = prepare(nn.Sequential(nn.Conv2d(3, 32, 1), *stages, nn.Conv2d(32, 3, 1)).to(device))
    image = torch.randn(4, 3, 32, 32).to(device)
    for rate in torch.linspace(0.02, 0.001, 200).tolist():
        image = (image - rate * run(image)) / (1 - rate) ** 0.5
    return [image.std().item()]


@job
def solver(device: str, prepare: Prepare) -> list[float]:
    """Trains through an adaptive solver, whose number of steps follows the data."""
    import torchdiffeq

    model = nn.Sequential(nn.Linear(2, 50), nn.Tanh(), nn.Linear(50, 2)).to(device)
    run, times = prepare(model), torch.linspace(0, 2, 10).to(device)

    def loss_of(_: int) -> Tensor:
        path = torchdiffeq.odeint(
            lambda _, y: run(y), torch.randn(20, 2).to(device), times, rtol=1e-5, atol=1e-6
        )
        return path.abs().mean()  # type: ignore[no-any-return]

    return train(model, torch.optim.RMSprop(model.parameters(), 1e-3), loss_of, 60)


@job
def rank_correlation(device: str, prepare: Prepare) -> list[float]:
    from torchmetrics.functional import kendall_rank_corrcoef

    x = torch.randn(1000)
    return [kendall_rank_corrcoef(x.to(device), (x + torch.randn(1000)).to(device)).item()]  # type: ignore[union-attr]


@job
def clustering(device: str, prepare: Prepare) -> list[float]:
    points = (torch.randn(20000, 16) + 3 * torch.randn(20, 16).repeat(1000, 1)).to(device)
    centres, distance = points[:20].clone(), prepare(torch.cdist)
    for _ in range(30):
        nearest = distance(points, centres).argmin(1)
        centres = torch.stack([points[nearest == i].mean(0) for i in range(20)])
    return [centres.abs().mean().item()]


CELLS: tuple[Callable[[Tensor], Tensor], ...] = (
    lambda x: x.mean(0),
    lambda x: (x - x.mean(0)) / x.std(0),
    lambda x: x.T @ x,
    lambda x: x.softmax(1).max(1).values,
    lambda x: x.sort(0).values[:5],
    lambda x: (x > 0).sum(),
    lambda x: x.cumsum(0)[-1],
    lambda x: functional.normalize(x) @ functional.normalize(x).T,
    lambda x: x.clamp(-1, 1).square().sum(1),
    lambda x: torch.cat([x, -x]).relu().var(),
    lambda x: x.topk(3).values,
    lambda x: torch.where(x > 0, x, x.exp() - 1),
    lambda x: functional.layer_norm(x, x.shape[1:]).abs().amax(),
    lambda x: x[x[:, 0] > 0].sum(0),
    lambda x: x.flip(0).tanh() * x,
    lambda x: torch.linalg.vector_norm(x, dim=1),
)


@job
def notebook(device: str, prepare: Prepare) -> list[float]:
    """Small expressions, each computed and read once."""
    tables = [torch.randn(shape).to(device) for shape in ((100, 8), (37, 64))]
    return [float(cell(table).cpu().abs().sum()) for table in tables for cell in CELLS]
