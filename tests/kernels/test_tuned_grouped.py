"""Grouped products by the megablox kernels, in Pallas's interpreter, against PyTorch's CPU."""

import copy
import math

import pytest
import torch

from tests.kernels.test_tuned_attention import counts

pytestmark = [pytest.mark.slow, pytest.mark.needs("kernels")]

GROUPS = 4


def outcomes(device, left, right, offsets):
    """The CPU leaves unwritten what no group covers, so the groups are multiplied one by one."""
    left, right = (x.to(device, copy=True).requires_grad_() for x in (left, right))
    starts = [0, *offsets[:-1]]
    if device == "tpu":
        out = torch._grouped_mm(left, right, torch.tensor(offsets, dtype=torch.int32).to(device))
    elif left.dim() == 2:
        parts = [left[a:z] @ matrix for a, z, matrix in zip(starts, offsets, right, strict=True)]
        out = torch.cat([*parts, left.new_zeros(len(left) - offsets[-1], right.size(2))])
    else:
        parts = [matrix @ right[:, a:z] for a, z, matrix in zip(starts, offsets, left, strict=True)]
        out = torch.cat([*parts, left.new_zeros(left.size(1), right.size(1) - offsets[-1])], 1)
    grads = torch.autograd.grad(out, (left, right), whole_numbers(*out.shape).to(device))
    return [x.cpu() for x in (out.detach(), *grads)]


def whole_numbers(*shape):
    """Their sums are exact in float32, so any order gives the same bits."""
    return torch.randint(-2, 3, shape, generator=torch.Generator().manual_seed(0)).bfloat16()


def assert_same(left, right, offsets):
    ours, expected = (outcomes(device, left, right, offsets) for device in ("tpu", "cpu"))
    torch.testing.assert_close(ours, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("chip", "cuts_rows"), [("v5e", True), pytest.param("v6e", False, marks=pytest.mark.long)]
)
def test_offsets_are_data(interpret, chip, cuts_rows):
    interpret(chip)
    rows, stack = whole_numbers(4200, 1096), whole_numbers(GROUPS, 264, 1096)
    rows[4150, 7] = math.nan  # it must stay within its row and its group
    operands = (rows, stack.mT) if cuts_rows else (stack, rows.T)
    with torch.tpu.full_compiles():
        for offsets in ([700, 700, 4100, 4200], [0, 1, 513, 3000], [0, 0, 0, 0]):
            assert_same(*operands, offsets)
    assert counts() == (3, 0)
    assert torch.tpu.stats()["compiles"] == 1


@pytest.mark.long
def test_varying_rows_share_a_kernel(interpret):
    interpret("tpu7x")
    stack = whole_numbers(GROUPS, 256, 264)
    with torch.tpu.full_compiles():
        for count in (4200, 5000, 4607, 7001, 6100):
            assert_same(whole_numbers(count, 256), stack, [900, 2000, 2001, count - 5])
    assert counts() == (6, 0)  # for the first size, and for the bound
    assert torch.tpu.stats()["compiles"] == 2


@pytest.mark.long
def test_a_padded_batch_through_stock_transformers(interpret):
    """Mixtral has Llama's attention. With all experts chosen, rounding cannot alter the routing."""
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 256, "vocab_size": 64, "head_dim": 64}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_local_experts": 2}
    config = transformers.MixtralConfig(num_hidden_layers=1, **sizes, **heads)
    model = transformers.MixtralForCausalLM(config).bfloat16()
    tokens = torch.randint(64, (2, 1100))
    is_real = torch.arange(1100) >= torch.tensor([[0], [600]])

    def step(device, dtype):
        moved = copy.deepcopy(model).to(device, dtype)
        labels = tokens.masked_fill(~is_real, -100).to(device)
        out = moved(tokens.to(device), is_real.to(device), labels=labels, use_cache=False)
        out.loss.backward()
        return [
            x.detach().cpu().float() for x in (out.logits, *(p.grad for p in moved.parameters()))
        ]

    exact, rounded = step("cpu", torch.float32), step("cpu", torch.bfloat16)
    interpret("v6e")
    with torch.tpu.full_compiles():
        ours = step("tpu", torch.bfloat16)
    for mine, cpus, true in zip(ours, rounded, exact, strict=True):
        assert (mine - true).norm() <= 2 * (cpus - true).norm()
    assert counts() == (8, 0)
