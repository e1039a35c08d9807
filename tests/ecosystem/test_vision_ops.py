"""torchvision's own ops, against its kernels for the CPU."""

import pytest
import torch

ops = pytest.importorskip("torchvision.ops")
pytestmark = pytest.mark.long


def random_boxes(count, size=100.0, longest=40.0):
    starts = torch.rand(count, 2) * size
    return torch.cat([starts, starts + torch.rand(count, 2) * longest], 1)


def random_rois(count, images):
    """Some lie partly or wholly outside, and some are empty or inside out."""
    boxes = random_boxes(count, 50, 30) - 10
    boxes[1::7] = boxes[1::7].round()
    boxes[2::9, 2:] = boxes[2::9, :2]
    boxes[3::11] = boxes[3::11].roll(2, 1)
    return torch.cat([torch.randint(images, (count, 1)), boxes], 1)


def with_gradients(function, tensors, device):
    leaves = [x.detach().to(device).requires_grad_() for x in tensors]
    result = function(*leaves)
    weights = torch.randn(result.shape, generator=torch.Generator().manual_seed(0))
    return result, torch.autograd.grad(result, leaves, weights.to(result), allow_unused=True)


def check(function, *tensors, tolerance=1e-4):
    got, expected = (with_gradients(function, tensors, device) for device in ("tpu", "cpu"))
    torch.testing.assert_close(got, expected, check_device=False, rtol=tolerance, atol=tolerance)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("count", [0, 1, 127, 128, 129, 3000])
def test_nms(count):
    boxes, scores = random_boxes(count), torch.rand(count)
    # Whole numbers give equal scores, empty boxes, and overlaps that equal the threshold.
    for case in (boxes, scores), ((boxes / 8).round(), (scores * 9).round()):
        for dtype in (torch.float32, torch.float64):
            for threshold in (-1.0, 0.0, 0.2, 0.3, 0.5, 0.7, 1.0):
                kept = ops.nms(*(x.to("tpu", dtype) for x in case), threshold)
                assert torch.equal(kept.cpu(), ops.nms(*(x.to(dtype) for x in case), threshold))


def test_nms_with_nan():
    boxes, scores = random_boxes(200), torch.rand(200)
    boxes[::9, 1], boxes[::31, 2], scores[::13] = torch.nan, torch.inf, torch.nan
    assert torch.equal(ops.nms(boxes.tpu(), scores.tpu(), 0.3).cpu(), ops.nms(boxes, scores, 0.3))


def test_batched_nms():
    case = random_boxes(700), torch.rand(700), torch.randint(4, (700,))
    kept = ops.batched_nms(*(x.tpu() for x in case), 0.4)
    assert torch.equal(kept.cpu(), ops.batched_nms(*case, 0.4))


@pytest.mark.parametrize("ratio", [-1, 1, 3])
@pytest.mark.parametrize("aligned", [False, True])
def test_roi_align(ratio, aligned):
    def align(x, rois):
        return ops.roi_align(x, rois, (3, 5), 0.5, ratio, aligned)

    check(align, torch.randn(2, 3, 17, 14), random_rois(60, 2))


@pytest.mark.parametrize("size", [(7, 7), (3, 5), (1, 1)])
def test_roi_pool(size):
    images = (torch.randn(2, 3, 17, 14) * 2).round()  # with ties
    check(lambda x, rois: ops.roi_pool(x, rois, size, 0.5), images, random_rois(200, 2))


@pytest.mark.parametrize("op", ["roi_align", "roi_pool"])
def test_unusual_regions(op):
    def pool(x, rois):
        return getattr(ops, op)(x, rois, 2)

    images, rois = torch.randn(2, 3, 17, 14), random_rois(9, 2)
    check(pool, images, rois[:0])
    check(pool, images[:, :, :1, :1], rois)
    check(pool, images.contiguous(memory_format=torch.channels_last), rois)
    check(pool, images.double(), rois.double(), tolerance=1e-12)


@pytest.mark.parametrize(("groups", "offset_groups"), [(1, 1), (2, 3), (6, 2)])
@pytest.mark.parametrize("offset_scale", [0, 3])
def test_deform_conv2d(groups, offset_groups, offset_scale):
    def convolve(x, offset, weight, bias=None, mask=None):
        return ops.deform_conv2d(x, offset, weight, bias, (2, 1), (1, 0), (1, 2), mask)

    x, weight = torch.randn(2, 6, 9, 8), torch.randn(12, 6 // groups, 3, 2)
    offset = torch.randn(2, offset_groups * 12, 5, 6) * offset_scale
    mask = torch.rand(2, offset_groups * 6, 5, 6)
    check(convolve, x, offset, weight, torch.randn(12), mask)
    check(convolve, x, offset, weight)
    check(convolve, x[:0], offset[:0], weight)


@pytest.mark.parametrize("op", ["roi_align", "roi_pool"])
def test_autocast_keeps_coordinates_in_float32(op):
    images, rois = torch.randn(2, 3, 17, 14).bfloat16(), random_rois(9, 2)
    with torch.autocast("tpu", torch.bfloat16):
        got = with_gradients(lambda x: getattr(ops, op)(x, rois.tpu(), 2), [images], "tpu")
    expected = with_gradients(
        lambda x: getattr(ops, op)(x.float(), rois, 2).bfloat16(), [images], "cpu"
    )
    torch.testing.assert_close(got, expected, check_device=False)


def test_compiled():
    def pool_the_best(images, boxes, scores):
        kept = boxes[ops.nms(boxes, scores, 0.5)]
        return ops.roi_align(images, [kept], 3, 0.1).relu()

    case = torch.randn(1, 3, 17, 14), random_boxes(50), torch.rand(50)
    got = with_gradients(torch.compile(pool_the_best, backend="tpu"), case, "tpu")
    expected = with_gradients(pool_the_best, case, "cpu")
    torch.testing.assert_close(
        (got[0], got[1][0]), (expected[0], expected[1][0]), check_device=False
    )


@pytest.mark.parametrize("imports", ["torchvision, torch_tpu", "torch_tpu, torchvision"])
def test_either_is_imported_first(run_script, imports):
    run_script(f"""
        import torch, {imports}
        images = torch.ones(1, 1, 4, 4, dtype=torch.bfloat16, device="tpu")
        boxes = torch.tensor([[0.0, 0, 3, 3]], device="tpu")
        with torch.autocast("tpu"):
            assert torchvision.ops.roi_align(images, [boxes], 1).item() == 1
        """)
