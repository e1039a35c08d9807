"""Strided nested tensors are made, moved, taken apart and padded. Other ops raise."""

import pytest
import torch
from torch.testing import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:.*nested.tensor")


@pytest.mark.parametrize(
    "shapes", [[(2, 3), (1, 3)], [(2, 3), (3, 2)], [(2, 2), (2, 2)], [(1,), (3,)]]
)
def test_nesting_keeps_values_and_gradients(shapes):
    def program(device):
        torch.manual_seed(0)
        parts = [torch.randn(shape).to(device).requires_grad_() for shape in shapes]
        nested = torch.nested.as_nested_tensor(parts)
        padded = nested.to_padded_tensor(-1.0)
        gradients = torch.autograd.grad(padded.square().sum(), parts)
        return padded, gradients, nested[1], nested.clone().unbind(), nested.cpu().unbind()

    assert_close(program("tpu"), program("cpu"), check_device=False)


def test_other_ops_raise():
    nested = torch.nested.as_nested_tensor(torch.ones(2, 3, device="tpu", requires_grad=True))
    with pytest.raises(NotImplementedError, match="aten::sin"):
        nested.sin()
