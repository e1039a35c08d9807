"""On some processors, XLA's CPU plugin hands large products to a library that keeps operands."""

import pytest
import torch


def square(x):
    return torch.cond(x[0, 0] > -99, lambda x: x @ x, lambda x: -x, (x,))


@pytest.mark.parametrize(
    ("function", "is_compiled"),
    [(torch.mm, False), (lambda x, weight: x @ weight.T, False), (lambda _, w: square(w), True)],
)
def test_a_product_sees_a_weight_that_was_updated_in_place(function, is_compiled, fresh_dynamo):
    torch.manual_seed(0)
    x, weight = torch.randint(-2, 3, (2, 1024, 1024)).float()
    ours = x.to("tpu"), weight.to("tpu")
    run = torch.compile(function, fullgraph=True) if is_compiled else function
    for _ in range(3):
        expected = weight @ weight if is_compiled else function(x, weight)
        assert torch.equal(run(*ours).cpu(), expected)
        for each in (weight, ours[1]):
            each.add_(1)
        torch.tpu.synchronize()
