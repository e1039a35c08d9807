"""The steps of SyncBatchNorm. The CPU has none, so it normalises the whole batch instead."""

import pytest
import torch
from torch.nn import functional

EPS, MOMENTUM = 1e-3, 0.25


def in_steps(shards, grads, weight, bias, running):
    """As SyncBatchNorm, with one shard for each process."""
    stats = [torch.batch_norm_stats(shard, EPS) for shard in shards]
    means, invstds = map(torch.stack, zip(*stats, strict=True))
    counts = torch.tensor([shard[:, 0].numel() for shard in shards], device="tpu")
    saved = torch.batch_norm_gather_stats_with_counts(
        shards[0], means, invstds, *running, MOMENTUM, EPS, counts.to(means.dtype)
    )
    pairs = list(zip(grads, shards, strict=True))
    parts = [torch.batch_norm_backward_reduce(*p, *saved, weight, True, True, True) for p in pairs]
    *sums, weight_grad, bias_grad = map(sum, zip(*parts, strict=True))
    outputs = [torch.batch_norm_elemt(shard, weight, bias, *saved, EPS) for shard in shards]
    input_grads = [
        torch.batch_norm_backward_elemt(*pair, *saved, weight, *sums, counts.int())
        for pair in pairs
    ]
    return torch.cat(outputs), torch.cat(input_grads), weight_grad, bias_grad, *running


@pytest.mark.parametrize(
    ("shape", "dtype", "memory_format"),
    [
        ((7, 3), torch.float64, torch.contiguous_format),
        ((7, 3, 2, 4), torch.float32, torch.channels_last),
        ((7, 3, 5), torch.bfloat16, torch.contiguous_format),
    ],
)
def test_uneven_shards_give_the_whole_batchs_results(shape, dtype, memory_format):
    torch.manual_seed(0)
    x, grad = (torch.randn(shape).add(m).to(dtype, memory_format=memory_format) for m in (2, 0))
    weight, bias, *running = torch.rand(4, 3, dtype=torch.promote_types(dtype, torch.float32))
    actual = in_steps(
        *(each.to("tpu").split([2, 5]) for each in (x, grad)),
        weight.to("tpu"),
        bias.to("tpu"),
        [each.to("tpu") for each in running],
    )
    leaves = [each.clone().requires_grad_() for each in (x, weight, bias)]
    y = functional.batch_norm(leaves[0], *running, *leaves[1:], True, MOMENTUM, EPS)
    expected = y, *torch.autograd.grad(y, leaves, grad), *running
    torch.testing.assert_close(actual, expected, check_device=False)
    assert [each.stride() for each in actual[:2]] == [x.stride()] * 2


def test_equal_counts_and_a_process_with_no_input():
    torch.manual_seed(0)
    x = torch.randn(2, 6, 3)
    expected = x.mean((0, 1)), x.var((0, 1), correction=0).add(EPS).rsqrt()
    x = x.to("tpu")
    stats = [torch.batch_norm_stats(shard, EPS) for shard in x]
    means, invstds = map(torch.stack, zip(*stats, strict=True))
    rest = None, None, MOMENTUM, EPS
    actual = torch.batch_norm_gather_stats(x[0], means, invstds, *rest, 6)
    torch.testing.assert_close(actual, expected, check_device=False)
    padded = [functional.pad(each, (0, 0, 1, 0)) for each in (means, invstds)]
    counts = x.new_tensor([0, 6, 6])
    actual = torch.batch_norm_gather_stats_with_counts(x[0, :0], *padded, *rest, counts)
    torch.testing.assert_close(actual, expected, check_device=False)
    with pytest.raises(RuntimeError, match="counts should contain 2 elements"):
        torch.batch_norm_gather_stats_with_counts(x[0], means, invstds, *rest, counts)


def test_only_the_wanted_gradients_are_made():
    x = torch.ones(4, 3, device="tpu")
    parts = torch.batch_norm_backward_reduce(x, x, x[0], x[0], None, True, False, False)
    assert [part if part is None else part.tolist() for part in parts] == [
        [4, 4, 4],
        [0, 0, 0],
        None,
        None,
    ]
