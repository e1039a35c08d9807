"""Large products take other forms on XLA's CPU plugin than the small ones of other tests."""

import pytest
import torch


def square(x):
    return torch.cond(x[0, 0] > -99, lambda x: x @ x, lambda x: -x, (x,))


@pytest.mark.parametrize(
    ("function", "is_compiled"),
    [(torch.mm, False), (lambda x, weight: x @ weight.T, False), (lambda _, w: square(w), True)],
)
def test_a_product_sees_a_weight_that_was_updated_in_place(function, is_compiled, fresh_dynamo):
    """On some processors the plugin would hand it to a library that keeps operands."""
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


def whole_numbers(*shape):
    return torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(shape[0])).float()


def assert_same_with_gradients(function, *inputs):
    def results(device):
        leaves = [x.detach().to(device).requires_grad_() for x in inputs]
        y = function(*leaves)
        y.backward(whole_numbers(*y.shape).to(y))
        return [x.detach().cpu() for x in (y, *(leaf.grad for leaf in leaves))]

    torch.testing.assert_close(results("tpu"), results("cpu"), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(3, 300, 400), (200, 512, 1024), (8200, 24, 20), (4099, 8, 16)]
)
def test_linear_layers(rows, inputs, outputs):
    shapes = (rows, inputs), (outputs, inputs), (outputs,)
    assert_same_with_gradients(torch.nn.functional.linear, *(whole_numbers(*s) for s in shapes))


@pytest.mark.parametrize(("size", "stride", "dilation"), [(2, 1, 1), (4, 2, 1), (3, 1, 2)])
def test_convolutions_of_small_images(size, stride, dilation):
    assert_same_with_gradients(
        lambda x, weight: torch.conv2d(x, weight, None, stride, dilation, dilation),
        whole_numbers(2, 40, size, size + 1),
        whole_numbers(48, 40, 3, 3),
    )
