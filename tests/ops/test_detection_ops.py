"""The rules for torchvision's ops, against plain loops. tests/ecosystem compares them with
torchvision itself, which the other tests do without."""

import itertools
import math

import pytest
import torch
from torch.nn import functional

REGIONS = "Tensor rois, float spatial_scale, SymInt pooled_height, SymInt pooled_width"
IMAGES = "SymInt batch_size, SymInt channels, SymInt height, SymInt width"
SAMPLING = "int sampling_ratio, bool aligned"
DEFORMATION = (
    "Tensor input, Tensor weight, Tensor offset, Tensor mask, Tensor bias, SymInt stride_h, "
    "SymInt stride_w, SymInt pad_h, SymInt pad_w, SymInt dilation_h, SymInt dilation_w, "
    "SymInt groups, SymInt offset_groups, bool use_mask"
)
SCHEMAS = {
    "nms": "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor",
    "roi_align": f"(Tensor input, {REGIONS}, {SAMPLING}) -> Tensor",
    "_roi_align_backward": f"(Tensor grad, {REGIONS}, {IMAGES}, {SAMPLING}) -> Tensor",
    "roi_pool": f"(Tensor input, {REGIONS}) -> (Tensor, Tensor)",
    "_roi_pool_backward": (
        f"(Tensor grad, {REGIONS.replace('rois', 'rois, Tensor argmax')}, {IMAGES}) -> Tensor"
    ),
    "deform_conv2d": f"({DEFORMATION}) -> Tensor",
    "_deform_conv2d_backward": (
        f"(Tensor grad, {DEFORMATION}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)"
    ),
}
ops = torch.ops.torchvision


@pytest.fixture(scope="module", autouse=True)
def schemas():
    library = torch.library.Library("torchvision", "FRAGMENT")
    for name, schema in SCHEMAS.items():
        if not hasattr(ops, name):
            library.define(name + schema)
    yield
    library._destroy()


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def random_boxes(count, size):
    starts = torch.rand(count, 2) * size - 2
    return torch.cat([starts, starts + torch.rand(count, 2) * size / 2], 1)


def regions(count, height, width):
    rois = torch.cat([torch.randint(2, (count, 1)), random_boxes(count, 2 * width)], 1)
    return torch.randn(2, 3, height, width, requires_grad=True), rois, torch.randn(count, 3, 2, 3)


def on_device(op, *arguments):
    return op(*(x.detach().tpu() if isinstance(x, torch.Tensor) else x for x in arguments))


def assert_close(got, expected):
    torch.testing.assert_close(got, expected, check_device=False, rtol=1e-4, atol=1e-4)


def plain_nms(boxes, scores, threshold):
    areas, kept = (boxes[:, 2:] - boxes[:, :2]).prod(1), []
    for i in scores.argsort(descending=True, stable=True).tolist():
        sides = boxes[kept, 2:].minimum(boxes[i, 2:]) - boxes[kept, :2].maximum(boxes[i, :2])
        shared = sides.clamp(min=0).prod(1)
        if not (shared / (areas[kept] + areas[i] - shared) > threshold).any():
            kept.append(i)
    return kept


def closeness(positions, size):
    """The weight of each pixel along an axis, in a linear sample at each position."""
    return (1 - (positions[..., None] - torch.arange(size)).abs()).clamp(min=0)


def bin_weights(low, high, bins, size, ratio):
    points = ratio if ratio > 0 else math.ceil((high - low) / bins)
    positions = low + (torch.arange(bins * points) + 0.5) * (high - low) / (bins * points)
    is_inside = (positions >= -1) & (positions <= size)
    weights = closeness(positions.clamp(0, size - 1), size) * is_inside[:, None]
    return weights.view(bins, points, size).mean(1)


def plain_align(images, rois, ratio):
    parts = []
    for image, box in zip(rois[:, 0].long(), (rois[:, 1:] / 2 - 0.5).tolist(), strict=True):
        rows = bin_weights(box[1], box[3], 2, images.shape[2], ratio)
        parts.append(rows @ images[image] @ bin_weights(*box[::2], 3, images.shape[3], ratio).T)
    return torch.stack(parts)


def plain_pool(images, rois):
    pooled = torch.zeros(len(rois), 3, 2, 3)
    for k, row, column in itertools.product(range(len(rois)), range(2), range(3)):
        box = (rois[k, 1:] / 2).round().int().tolist()
        window = images[int(rois[k, 0])]
        for axis, number, bins, (low, high) in (1, row, 2, box[1::2]), (2, column, 3, box[::2]):
            first = low + number * (high - low + 1) // bins
            end = low + math.ceil((number + 1) * (high - low + 1) / bins)
            window = window[(slice(None),) * axis + (slice(max(first, 0), max(end, 0)),)]
        if window.numel():
            pooled[k, :, row, column] = window.amax((1, 2))
    return pooled


def plain_deform(x, weight, offset, mask, bias):
    """With a 2x2 kernel, a stride of 2, a padding of 1, and two groups of each kind."""
    offset = offset.unflatten(1, (2, 2, 2, 2))  # group, tap's row, tap's column, y or x
    rows, columns = (torch.arange(size) * 2 - 1 for size in offset.shape[-2:])
    taps = torch.arange(2)
    ys = offset[:, :, :, :, 0] + rows[:, None] + taps.view(2, 1, 1, 1)
    xs = offset[:, :, :, :, 1] + columns + taps.view(2, 1, 1)
    samples = torch.einsum(
        "ngchw,ngijyxh,ngijyxw,ngijyx->ngcyixj",
        x.unflatten(1, (2, -1)),
        closeness(ys, x.shape[2]),
        closeness(xs, x.shape[3]),
        mask.unflatten(1, (2, 2, 2)),
    )
    spread = samples.reshape(*x.shape[:2], 2 * len(rows), 2 * len(columns))
    return functional.conv2d(spread, weight, bias, stride=2, groups=2)


def check_nms(count):
    boxes, scores = random_boxes(count, 50), torch.randint(40, (count,)).float()
    assert on_device(ops.nms, boxes, scores, 0.3).tolist() == plain_nms(boxes, scores, 0.3)


def check_align(count, height, width, ratio=-1):
    images, rois, grad = regions(count, height, width)
    got = [
        on_device(ops.roi_align, images, rois, 0.5, 2, 3, ratio, True),
        on_device(ops._roi_align_backward, grad, rois, 0.5, 2, 3, *images.shape, ratio, True),
    ]
    expected = plain_align(images, rois, ratio)
    assert_close(got, [expected, *torch.autograd.grad(expected, images, grad)])


def check_pool(count, height, width):
    images, rois, grad = regions(count, height, width)
    pooled, argmax = on_device(ops.roi_pool, images, rois, 0.5, 2, 3)
    of_images = on_device(ops._roi_pool_backward, grad, rois, argmax, 0.5, 2, 3, *images.shape)
    expected = plain_pool(images, rois)
    assert_close([pooled, of_images], [expected, *torch.autograd.grad(expected, images, grad)])


def check_deform(count, height, width):
    points = (height // 2 + 1, width // 2 + 1)
    shapes = (count, 6, height, width), (4, 3, 2, 2), (count, 16, *points), (count, 8, *points), 4
    tensors = [torch.randn(shape, requires_grad=True) for shape in shapes]
    grad, settings = torch.randn(count, 4, *points), (2, 2, 1, 1, 1, 1, 2, 2, True)
    got = [
        on_device(ops.deform_conv2d, *tensors, *settings),
        *on_device(ops._deform_conv2d_backward, grad, *tensors, *settings),
    ]
    expected = plain_deform(*tensors)
    assert_close(got, [expected, *torch.autograd.grad(expected, tensors, grad)])


@pytest.mark.slow
@pytest.mark.parametrize(
    "check",
    [lambda count, *_: check_nms(count * 20), check_align, check_pool, check_deform],
    ids=["nms", "roi_align", "roi_pool", "deform_conv2d"],
)
def test_one_padded_program_serves_many_sizes(check):
    check(25, 31, 21)
    check(19, 22, 29)
    compiles = torch.tpu.stats()["compiles"]
    check(21, 26, 18)
    assert torch.tpu.stats()["compiles"] == compiles


def test_roi_align_with_a_fixed_number_of_samples():
    check_align(9, 7, 8, ratio=2)


def test_no_boxes():
    check_nms(0)
    images, rois, _ = regions(0, 4, 4)
    assert on_device(ops.roi_align, images, rois, 1.0, 2, 3, -1, True).cpu().shape == (0, 3, 2, 3)


def test_bad_arguments():
    images, rois, _ = regions(3, 4, 4)
    with pytest.raises(RuntimeError, match="same number of elements"):
        on_device(ops.nms, rois[:, 1:], torch.rand(4), 0.5)
    with pytest.raises(RuntimeError, match=r"Tensor\[K, 5\]"):
        on_device(ops.roi_pool, images, rois[:, 1:], 1.0, 2, 2)
    with pytest.raises(RuntimeError, match="expected scalar type Float for `rois`"):
        on_device(ops.roi_pool, images, rois.double(), 1.0, 2, 2)
    with pytest.raises(IndexError, match="out of bounds"):
        on_device(ops.roi_pool, images, rois + 2, 1.0, 2, 2)[0].cpu()
    tensors = images, torch.rand(1, 3, 2, 2), torch.rand(2, 8, 4, 4), images, torch.rand(1)
    with pytest.raises(RuntimeError, match=r"`offset` to have size \[2, 8, 3, 3\]"):
        on_device(ops.deform_conv2d, *tensors, 1, 1, 0, 0, 1, 1, 1, 1, False)
