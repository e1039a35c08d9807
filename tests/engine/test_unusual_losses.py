"""Work on wide logits that is near to what runs in chunks, and must be right either way.

There are as many tokens as words, so that sizes alone do not tell their axes apart.
"""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

pytestmark = pytest.mark.long

WORDS, DEPTH = 5800, 8


def entropy(x):
    return -(x.softmax(-1) * x.log_softmax(-1)).sum(-1)


def ramp(x):
    return torch.linspace(0.2, 1.7, WORDS).to(x.device)


def plain(x, y):
    return F.cross_entropy(x.flatten(0, -2), y.flatten())


def twice_differentiated(x, y):
    (slope,) = torch.autograd.grad(plain(x, y), x, create_graph=True)
    return slope.square().sum() * WORDS


LOSSES = {
    "entropy": lambda x, y: entropy(x).mean(),
    "both ways": lambda x, y: plain(x, y) + plain(x.flatten(0, -2).T, y),
    "over the tokens": lambda x, y: x.flatten(0, -2).log_softmax(0)[:, 3].mean(),
    "with its transpose": lambda x, y: plain(x.view(WORDS, -1) + x.view(WORDS, -1).T, y),
    "scaled by token": lambda x, y: plain(x * ramp(x).view(*y.shape, 1), y),
    "scaled by word": lambda x, y: plain(x * ramp(x), y),
    "less each word's mean": lambda x, y: plain(x - x.flatten(0, -2).mean(0), y),
    "less each token's mean by word": lambda x, y: plain(x - x.flatten(0, -2).mean(1), y),
    "over its largest": lambda x, y: plain(x / x.abs().max(), y),
    "normalised": lambda x, y: plain(F.normalize(x, dim=-1) * 30, y),
    "with accuracy": lambda x, y: plain(x, y) * (1 + (x.argmax(-1) % 2).float().mean()),
    "of its own choice": lambda x, y: plain(x, x.argmax(-1)),
    "soft labels": lambda x, y: F.cross_entropy(
        x.view(WORDS, -1), x.view(WORDS, -1).cos().softmax(1)
    ),
    "distilled": lambda x, y: (
        F.kl_div(x.log_softmax(-1), (x * 2).softmax(-1), reduction="sum") / 99
    ),
    "next against this": lambda x, y: entropy(x[..., 1:, :] - x[..., :-1, :]).mean(),
    "two slices": lambda x, y: plain(x[..., 2:, :], y[..., 2:]) + entropy(x[..., :-5, :]).mean(),
    "sliced and whole": lambda x, y: plain(x[..., 1:, :], y[..., :-1]) + entropy(x).mean(),
    "sliced after": lambda x, y: entropy(x)[..., 7:].mean() + x.log_softmax(-1)[..., 9:, :].mean(),
    "sliced sums": lambda x, y: x[..., 1:, :].softmax(-1).flatten(0, -2).sum(0).square().mean(),
    "every other": lambda x, y: plain(x[..., ::2, :], y[..., ::2]),
    "fewer words": lambda x, y: plain(x[..., :-10], y % 100),
    "reordered": lambda x, y: plain(x.view(4, -1, WORDS).transpose(0, 1), y),
    "masked words": lambda x, y: plain(x.masked_fill(ramp(x) > 1.5, -torch.inf), y % 100),
    "causal": lambda x, y: entropy(x.view(WORDS, -1).tril()).mean(),
    "focal": lambda x, y: (1 - x.softmax(-1).gather(-1, y[..., None])).pow(2).mul(99).mean(),
    "two gathered": lambda x, y: x.log_softmax(-1).gather(-1, torch.stack([y, y // 2], -1)).mean(),
    "binary": lambda x, y: F.softplus(x).sum(-1).log().mean(),
    "as attention": lambda x, y: (x.softmax(-1) @ ramp(x)[:, None].expand(-1, 3).sin()).sum(),
    "weighted by all": lambda x, y: (entropy(x).flatten().softmax(0) * entropy(x).flatten()).sum(),
    "twice differentiated": twice_differentiated,
}


def results(device, loss_of, shape):
    torch.manual_seed(0)
    head = torch.nn.Linear(DEPTH, WORDS).to(device)
    hidden = torch.randn(*shape, DEPTH).to(device).requires_grad_()
    loss = loss_of(head(hidden), torch.randint(WORDS, shape).to(device))
    loss.backward()
    return loss.detach(), hidden.grad, head.weight.grad


@pytest.mark.parametrize("shape", [(WORDS,), (2, WORDS // 2)], ids=["flat", "batched"])
@pytest.mark.parametrize("name", LOSSES)
def test_it_gives_the_cpus_loss_and_gradients(name, shape):
    ours = results("tpu", LOSSES[name], shape)
    for mine, right in zip(ours, results("cpu", LOSSES[name], shape), strict=True):
        assert_close(mine.cpu(), right, rtol=0, atol=5e-4 * right.abs().max().item())
