"""A wide projection and its loss run a few rows at a time, and give the CPU's answers."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

pytestmark = pytest.mark.needs("chunked_losses")

BATCH, LENGTH, DEPTH, WORDS = 3, 347, 8, 32400  # just large enough, and no multiple of a chunk
LOGITS_BYTES = 4 * BATCH * LENGTH * WORDS


def padded_labels(logits, labels):
    """As transformers has it."""
    labels = F.pad(labels, (0, 1), value=-100)[..., 1:].contiguous()
    return F.cross_entropy(logits.float().view(-1, WORDS), labels.view(-1))


def summed(logits, labels):
    """As TorchTitan has it."""
    total = F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="sum")
    return total / (labels != -100).sum()


def shifted_and_smoothed(logits, labels):
    logits = logits[:, :-1].contiguous().view(-1, WORDS)
    return F.cross_entropy(logits, labels[:, 1:].reshape(-1), label_smoothing=0.1)


def capped_and_weighted(logits, labels):
    weights = torch.linspace(0.5, 1.5, WORDS).to(logits.device)
    return F.cross_entropy((logits / 3).tanh().mul(3).transpose(1, 2), labels, weights)


def with_z_loss(logits, labels):
    return summed(logits, labels) + 0.01 * logits.logsumexp(-1).square().mean()


def of_whole_sequences(logits, labels):
    """As in preference tuning, the gradient depends on the losses."""
    losses = F.cross_entropy(logits.view(-1, WORDS), labels.view(-1), reduction="none")
    return F.softplus(losses.view(labels.shape).mean(1).diff()).sum()


def by_gathering(logits, labels):
    return -logits.log_softmax(-1).gather(-1, labels.clamp(min=0).unsqueeze(-1)).mean()


def by_selecting(logits, labels):
    """As TRL has it."""
    logits, labels = logits[:, :-1], labels[:, 1:]
    chosen = logits.gather(-1, labels.clamp(min=0).unsqueeze(-1)).squeeze(-1)
    return ((logits.logsumexp(-1) - chosen) * (labels >= 0)).sum(1).square().mean()


def results(device, loss_of, dtype=torch.float32, length=LENGTH, keeps_logits=False):
    torch.manual_seed(0)
    head = torch.nn.Linear(DEPTH, WORDS).to(device, dtype)
    hidden = torch.randn(BATCH, length, DEPTH).to(device, dtype).requires_grad_()
    labels = torch.randint(WORDS, (BATCH, length))
    labels[:, ::7] = -100
    logits = head(hidden)
    loss = loss_of(logits, labels.to(device))
    loss.backward()
    return loss.detach(), hidden.grad, head.weight.grad, head.bias.grad, *[logits] * keeps_logits


def compare(loss_of, tolerance=1e-4, **options):
    """Gives the most that a program needs, in float32 logits."""
    with torch.tpu.capture() as programs:
        ours = results("tpu", loss_of, **options)
    for mine, right in zip(ours, results("cpu", loss_of, **options), strict=True):
        assert_close(mine.cpu(), right, rtol=0, atol=tolerance * right.abs().max().item())
    return max(program.estimate("v6e-1").peak_bytes for program in programs) / LOGITS_BYTES


@pytest.mark.slow
@pytest.mark.parametrize(
    "loss_of",
    [
        padded_labels,
        shifted_and_smoothed,
        by_selecting,
        capped_and_weighted,
        with_z_loss,
        of_whole_sequences,
        by_gathering,
    ],
)
def test_the_logits_are_never_whole(loss_of):
    assert compare(loss_of) < 0.5


def test_bfloat16_logits_that_are_cast():
    assert compare(summed, 2e-2, dtype=torch.bfloat16) < 0.25


@pytest.mark.slow
def test_logits_that_are_held_are_the_only_copy():
    assert 1 < compare(padded_labels, keeps_logits=True) < 1.5


@pytest.mark.slow
def test_varying_lengths_share_a_program():
    for length in (350, 355):
        compare(padded_labels, length=length)
    torch.tpu.reset_stats()
    assert compare(padded_labels, length=360) < 0.5
    assert torch.tpu.stats()["compiles"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("depth", [DEPTH, 528])
def test_few_tokens_for_the_features_stay_whole(depth):
    weight = torch.ones(WORDS, depth).to("tpu")
    hidden, labels = torch.ones(BATCH, LENGTH, depth).to("tpu"), torch.ones(BATCH, LENGTH).long()
    with torch.tpu.full_compiles(), torch.tpu.capture() as programs:
        loss = summed(hidden @ weight.T, labels.to("tpu"))
    assert loss.item() == pytest.approx(math.log(WORDS), rel=1e-4)
    assert any("stablehlo.while" in each.stablehlo() for each in programs) == (depth == DEPTH)


def test_a_bad_label_still_raises():
    with pytest.raises(IndexError):
        results("tpu", lambda logits, labels: summed(logits, labels + 200))[0].item()


@pytest.mark.slow
def test_a_deep_models_first_step_keeps_its_loss_in_one_block(disable):
    def deep(device):
        torch.manual_seed(0)
        layers = [torch.nn.Linear(DEPTH, DEPTH).to(device) for _ in range(48)]
        head = torch.nn.Linear(DEPTH, WORDS).to(device)
        x = torch.randn(BATCH, LENGTH, DEPTH).to(device)
        for layer in layers:
            x = x + layer(x).tanh()
        padded_labels(head(x), torch.randint(WORDS, (BATCH, LENGTH)).to(device)).backward()
        return layers[0].weight.grad.cpu()

    right = deep("cpu")
    for names in ([], ["chunked_losses"]):
        disable(*names)
        with torch.tpu.capture() as programs:
            assert_close(deep("tpu"), right, rtol=1e-3, atol=1e-4)
        most = max(program.estimate("v6e-1").peak_bytes for program in programs)
        assert len(programs) > 8 and (most > LOGITS_BYTES / 2) == bool(names)
