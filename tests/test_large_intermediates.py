"""Ops whose plain form would hold something far larger than their result."""

import math
import re

import pytest
import torch
import torch.nn.functional as F


def most_elements(programs):
    shapes = re.findall(r"tensor<((?:\d+x)+)", "".join(each.stablehlo() for each in programs))
    return max(math.prod(map(int, shape.split("x")[:-1])) for shape in shapes)


def with_gradients(function, inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    y = function(*inputs)
    return [y, *torch.autograd.grad(y, inputs, y.detach().cos())]


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x, y: torch.cdist(x, y, p=1), [(2, 301, 40), (257, 40)]),
        (lambda x, y: torch.cdist(x, y, p=3), [(401, 40), (307, 40)]),
        (F.pdist, [(401, 40)]),
    ],
)
def test_distances_go_by_blocks_of_rows(function, shapes):
    inputs = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
    with torch.tpu.capture() as programs:
        ours = with_gradients(function, [x.to("tpu") for x in inputs])
    assert most_elements(programs) <= 2**22
    torch.testing.assert_close([x.cpu() for x in ours], with_gradients(function, inputs))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "dtype"), [((2, 33, 1024, 4), torch.float32), ((70, 16, 256, 4), torch.half)]
)
def test_attention_with_many_heads_goes_by_tiles(shape, dtype):
    def attend(*inputs):
        return F.scaled_dot_product_attention(*inputs, is_causal=True)

    inputs = [torch.randn(shape).to(dtype) for _ in range(3)]
    with torch.tpu.capture() as programs:
        ours = with_gradients(attend, [x.to("tpu") for x in inputs])
    assert most_elements(programs) <= 2**23
    for found, exact in zip(ours, with_gradients(attend, [x.float() for x in inputs]), strict=True):
        slack = max(4 * torch.finfo(dtype).eps, 1e-5) * exact.abs().max().item()
        torch.testing.assert_close(found.cpu().float(), exact, rtol=0, atol=slack)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.not_posed  # the CPU's compiler needs a rewrite for this that a TPU's text lacks
def test_many_tensors_are_joined_in_groups(dtype):
    parts = [torch.randn(2, 1 + index % 3).to(dtype) for index in range(129)]
    moved = [part.to("tpu") for part in parts]
    with torch.tpu.capture() as programs:
        ours = torch.cat(moved, 1)
    assert torch.equal(ours.cpu(), torch.cat(parts, 1))
    joins = re.findall(r'concatenate"\((.*?)\)', programs[0].stablehlo())
    assert max(operands.count("%") for operands in joins) <= 64
