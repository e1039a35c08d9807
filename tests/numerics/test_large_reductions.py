"""Reductions that are large enough to be rewritten for the CPU plugin's sake."""

import pytest
import torch


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_extremes_keep_nan_infinity_and_sign(dtype):
    x = torch.randn(200, 300, dtype=dtype)
    x[3, 4], x[4, 9], x[5], x[6], x[7] = torch.nan, -torch.nan, -torch.inf, torch.inf, -x[7].abs()

    def extremes(x):
        return [x.amax(1), x.amin(1), x.amax(0), x[5:].min(), x.max()]

    ours = [result.cpu() for result in extremes(x.to("tpu"))]
    torch.testing.assert_close(ours, extremes(x), equal_nan=True, rtol=0, atol=0)


def test_sums_over_leading_axes():
    x = torch.rand(16, 200, 3, 5)
    x[0, 0, 0, 0], x[1, 1, 1, 1] = torch.nan, torch.inf
    ours = x.to("tpu").sum((0, 1)).cpu()
    torch.testing.assert_close(ours, x.sum((0, 1)), equal_nan=True, rtol=1e-5, atol=0)
