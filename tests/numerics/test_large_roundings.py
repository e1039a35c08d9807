"""On XLA's CPU plugin, large results are rounded to bfloat16 by integer arithmetic of our own."""

import pytest
import torch


def assert_same_bits(ours, expected):
    ours = ours.cpu()
    assert torch.equal(ours.isnan(), expected.isnan())
    bits = [x.masked_fill(x.isnan(), 0).view(torch.int16) for x in (ours, expected)]
    assert torch.equal(*bits)


def test_each_bfloat16_is_rounded_to_from_both_sides_and_at_a_tie():
    """That takes in subnormals, overflow, and NaNs whose payloads are all in the lower half."""
    upper = torch.arange(-(2**15), 2**15, dtype=torch.int32) << 16
    lower = torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], dtype=torch.int32)
    x = (upper[:, None] | lower).view(torch.float32)
    assert_same_bits(x.to("tpu").bfloat16(), x.bfloat16())


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: x * y + x,
        lambda x, y: (x - y) / y / y,
        lambda x, y: (x + 1) + 3,
        lambda x, y: x.abs().sqrt() * x.abs().sqrt(),
        lambda x, y: x * (y > 0),
        lambda x, y: torch.cat([x * y, y]).neg(),
    ],
)
def test_each_op_rounds_its_own_result(function):
    x, y = torch.randn(2, 300, 257, generator=torch.Generator().manual_seed(0)).bfloat16()
    x[0, :4] = torch.tensor([torch.nan, torch.inf, -0.0, 0.0])
    y[0, :4] = -1
    assert_same_bits(function(x.to("tpu"), y.to("tpu")), function(x, y))


@pytest.mark.not_posed
@pytest.mark.needs("rewrites")
def test_the_compilers_narrow_rounding_is_not_used():
    x = torch.ones(300, 257).bfloat16().to("tpu")
    with torch.tpu.capture() as programs:
        (x * x + x).cpu()
    lines = programs[0].stablehlo().splitlines()
    makers = [line for line in lines if line.endswith("-> tensor<300x257xbf16>")]
    assert makers and all("bitcast_convert" in line for line in makers)
