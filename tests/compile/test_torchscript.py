"""A module that torch.jit.trace has recorded on the device follows new inputs."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")

LAYERS = {
    "conv1d": (lambda: nn.Conv1d(2, 3, 3, padding="same"), (2, 2, 6)),
    "conv2d": (
        lambda: nn.Sequential(nn.Conv2d(2, 4, 3, groups=2), nn.BatchNorm2d(4)),
        (2, 2, 5, 5),
    ),
    "transposed": (lambda: nn.ConvTranspose3d(1, 2, 2, 2), (1, 2, 2, 2)),
    "lstm cell": (lambda: nn.LSTMCell(3, 2), (2, 3)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_trace_follows_its_input(name):
    def program(device):
        torch.manual_seed(0)
        make, shape = LAYERS[name]
        model, x = make().eval().to(device), torch.randn(shape).to(device).requires_grad_()
        traced = torch.jit.trace(model, torch.zeros_like(x), check_trace=False)
        results = [traced(x) for _ in range(3)]  # the third call runs the optimized graph
        last = results[-1][0]
        return results, torch.autograd.grad(last.flatten()[0], x)

    assert_close(program("tpu"), program("cpu"), check_device=False)
