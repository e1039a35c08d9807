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
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    y = function(*inputs)
    return [y, *torch.autograd.grad(y, [x for x in inputs if x.requires_grad], y.detach().cos())]


def assert_goes_by_chunks(function, *inputs):
    with torch.tpu.capture() as programs:
        ours = with_gradients(function, [x.to("tpu") for x in inputs])
    assert most_elements(programs) <= 2**22
    torch.testing.assert_close([x.cpu() for x in ours], with_gradients(function, inputs))


def real(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(1))


def indices(bound, *shape):
    return torch.randint(bound, shape, generator=torch.Generator().manual_seed(2))


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x, y: torch.cdist(x, y, p=1), [(2, 301, 40), (257, 40)]),
        (lambda x, y: torch.cdist(x, y, p=3), [(401, 40), (307, 40)]),
        (F.pdist, [(401, 40)]),
    ],
)
def test_distances_go_by_chunks(function, shapes):
    assert_goes_by_chunks(function, *(real(*shape) for shape in shapes))


@pytest.mark.parametrize(
    ("mode", "image", "grid"),
    [
        ("bilinear", (2, 64, 9, 8), (2, 101, 97, 2)),
        ("bicubic", (2, 16, 9, 8), (2, 101, 97, 2)),
        ("bilinear", (2, 32, 5, 6, 7), (2, 3, 33, 97, 3)),
    ],
)
def test_grid_sample_goes_by_chunks(mode, image, grid):
    assert_goes_by_chunks(
        lambda x, at: F.grid_sample(x, at, mode, align_corners=False), real(*image), real(*grid)
    )


@pytest.mark.parametrize("mode", ["sum", "mean", "max", "weighted"])
def test_embedding_bags_go_by_chunks(mode):
    def gather(table, ids, offsets, scales=None):
        reduction = "sum" if mode == "weighted" else mode
        return F.embedding_bag(
            ids, table, offsets, mode=reduction, per_sample_weights=scales, padding_idx=3
        )

    offsets = torch.tensor([0, 5, 5, 16_000, 17_000, 20_010])
    scales = [real(20_011)] if mode == "weighted" else []
    assert_goes_by_chunks(gather, real(5000, 256), indices(5000, 20_011), offsets, *scales)


def test_pairs_of_labels_go_by_chunks():
    targets = indices(301, 50, 300) - 1
    assert_goes_by_chunks(
        lambda x, y: F.multilabel_margin_loss(x, y, reduction="none"), real(50, 300), targets
    )


def test_chunks_are_right_when_their_axis_is_padded():
    table = real(500, 256)
    for count in (20_011, 21_000, 22_345, 19_001):
        inputs = table, indices(500, count), torch.tensor([0, 16_000, 17_000])

        def gather(table, ids, offsets):
            return F.embedding_bag(ids, table, offsets, mode="sum")

        ours = with_gradients(gather, [x.to("tpu") for x in inputs])
        torch.testing.assert_close([x.cpu() for x in ours], with_gradients(gather, inputs))


@pytest.mark.parametrize("shared_side", [0, 1])
def test_a_matrix_that_is_expanded_to_a_batch_is_not_copied(shared_side):
    def multiply(matrix, batch):
        shared = matrix.expand(100, -1, -1)
        return torch.bmm(batch.mT, shared) if shared_side else torch.bmm(shared, batch)

    inputs = real(64, 64), real(100, 64, 2)
    with torch.tpu.capture() as programs:
        ours = multiply(*(x.to("tpu") for x in inputs))
    (product,) = re.findall(r"dot_general.*", programs[0].stablehlo())
    assert "<64x64xf64>" in product
    torch.testing.assert_close(ours.cpu(), multiply(*inputs))


def test_keys_are_not_copied_for_each_head_that_shares_them():
    inputs = real(2, 32, 1, 64).float(), *real(2, 2, 2, 2048, 64).float()
    with torch.tpu.capture() as programs:
        ours = F.scaled_dot_product_attention(*(x.to("tpu") for x in inputs), enable_gqa=True)
    assert most_elements(programs) <= inputs[1].numel()
    torch.testing.assert_close(ours.cpu(), F.scaled_dot_product_attention(*inputs, enable_gqa=True))


@pytest.mark.parametrize(
    ("shape", "dtype"), [((2, 9, 1024, 4), torch.float32), ((18, 16, 256, 4), torch.half)]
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
@pytest.mark.needs("rewrites")
def test_many_tensors_are_joined_in_groups(dtype):
    parts = [torch.randn(2, 1 + index % 3).to(dtype) for index in range(129)]
    moved = [part.to("tpu") for part in parts]
    with torch.tpu.capture() as programs:
        ours = torch.cat(moved, 1)
    assert torch.equal(ours.cpu(), torch.cat(parts, 1))
    joins = re.findall(r'concatenate"\((.*?)\)', programs[0].stablehlo())
    assert max(operands.count("%") for operands in joins) <= 64
