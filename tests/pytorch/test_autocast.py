"""Autocast follows CUDA's policies, with bfloat16 as its default."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

BF16, F32, F64 = torch.bfloat16, torch.float32, torch.float64

POLICIES = {
    "matmul": (lambda x: x @ x, F32, BF16),
    "linear": (lambda x: F.linear(x, x.bfloat16(), x[0]), F32, BF16),
    "einsum": (lambda x: torch.einsum("ij,jk", x, x), F32, BF16),
    "conv": (lambda x: F.conv1d(x, x[None, :, :2]), F32, BF16),
    "attention": (lambda x: F.scaled_dot_product_attention(x, x, x), F32, BF16),
    "double": (lambda x: x @ x, F64, F64),
    "exp": (torch.exp, BF16, F32),
    "layer_norm": (lambda x: F.layer_norm(x, [4]), BF16, F32),
    "mse_loss": (lambda x: F.mse_loss(x, x), BF16, F32),
    "softmax": (lambda x: x.softmax(0), BF16, F32),
    "sum": (torch.sum, BF16, F32),
    "sum_with_dtype": (lambda x: x.sum(dtype=BF16), BF16, BF16),
    "sum_of_integers": (torch.sum, torch.int32, torch.int64),
    "dot": (lambda x: x[0].dot(x[1].float()), BF16, F32),
    "narrow_dot": (lambda x: x[0].dot(x[1]), BF16, BF16),
    "relu": (torch.relu, BF16, BF16),
}


@pytest.mark.parametrize(("compute", "given", "expected"), POLICIES.values(), ids=POLICIES)
def test_policy(compute, given, expected):
    x = torch.ones(4, 4, dtype=given).to("tpu")
    with torch.autocast("tpu"):
        assert compute(x).dtype == expected


def test_only_the_device_is_cast_and_only_inside():
    host, x = torch.ones(2, 2), torch.ones(2, 2, device="tpu")
    with torch.autocast("tpu", dtype=torch.float16):
        assert (x @ x).dtype == torch.float16
        assert (host @ host).dtype == F32
        with torch.autocast("tpu", enabled=False):
            assert (x @ x).dtype == F32
    assert (x @ x).dtype == F32


def test_gradients_are_the_cpus():
    def gradients(device):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)).to(device)
        x = torch.randn(6, 4).to(device)
        with torch.autocast(device, dtype=BF16):
            output = model(x)
        output.float().sum().backward()
        return [parameter.grad.cpu() for parameter in model.parameters()]

    # The gradients are float32, but were computed in bfloat16.
    assert_close(gradients("tpu"), gradients("cpu"), rtol=1.6e-2, atol=1e-5)
