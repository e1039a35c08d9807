"""torchvision's Faster R-CNN and Mask R-CNN, made small, on images and boxes of varying sizes."""

import pytest
import torch
from torch import nn

torchvision = pytest.importorskip("torchvision")
detection = torchvision.models.detection
pytestmark = pytest.mark.long

CLASSES, WIDTH = 4, 8


def small_detector(kind):
    torch.manual_seed(0)
    stages = nn.Sequential(
        nn.Sequential(nn.Conv2d(3, WIDTH, 4, 4), nn.ReLU()),
        nn.Sequential(nn.Conv2d(WIDTH, WIDTH, 3, 2, 1), nn.ReLU()),
    )
    backbone = detection.backbone_utils.BackboneWithFPN(
        stages, {"0": "0", "1": "1"}, [WIDTH, WIDTH], WIDTH
    )
    settings = {
        "min_size": 64,
        "max_size": 128,
        "rpn_anchor_generator": detection.anchor_utils.AnchorGenerator(
            ((16,), (32,), (64,)), ((0.5, 1.0, 2.0),) * 3
        ),
        "rpn_pre_nms_top_n_train": 60,
        "rpn_pre_nms_top_n_test": 40,
        "rpn_batch_size_per_image": 64,
        "box_batch_size_per_image": 48,
        "box_detections_per_img": 12,
        "box_roi_pool": torchvision.ops.MultiScaleRoIAlign(
            ["0", "1"], 3, 2, canonical_scale=32, canonical_level=3
        ),
        "box_head": detection.faster_rcnn.TwoMLPHead(WIDTH * 9, 16),
        "box_predictor": detection.faster_rcnn.FastRCNNPredictor(16, CLASSES),
    }
    if kind == "faster":
        return detection.FasterRCNN(backbone, **settings)
    return detection.MaskRCNN(
        backbone,
        mask_roi_pool=torchvision.ops.MultiScaleRoIAlign(
            ["0", "1"], 4, 2, canonical_scale=32, canonical_level=3
        ),
        mask_head=detection.mask_rcnn.MaskRCNNHeads(WIDTH, [WIDTH], 1),
        mask_predictor=detection.mask_rcnn.MaskRCNNPredictor(WIDTH, WIDTH, CLASSES),
        **settings,
    )


def example(generator):
    height, width, count = (
        int(torch.randint(*limits, (), generator=generator))
        for limits in ((40, 60), (40, 60), (1, 7))
    )
    image = torch.rand(3, height, width, generator=generator)
    starts = torch.rand(count, 2, generator=generator) * 20
    boxes = torch.cat([starts, starts + 6 + torch.rand(count, 2, generator=generator) * 14], 1)
    masks = torch.zeros(count, height, width, dtype=torch.uint8)
    for mask, (left, top, right, bottom) in zip(masks, boxes.int().tolist(), strict=True):
        mask[top:bottom, left:right] = 1
    labels = torch.randint(1, CLASSES, (count,), generator=generator)
    return image, {"boxes": boxes, "labels": labels, "masks": masks}


def batch(step, device):
    generator = torch.Generator().manual_seed(step)
    examples = [example(generator) for _ in range(2)]
    images = [image.to(device) for image, _ in examples]
    return images, [{name: x.to(device) for name, x in target.items()} for _, target in examples]


def train_step(model, optimizer, images, targets):
    losses = model(images, targets)
    sum(losses.values()).backward()
    optimizer.step()
    optimizer.zero_grad()
    return {name: loss.item() for name, loss in losses.items()}


@torch.no_grad()
def predict(model, images):
    return [{name: x.cpu() for name, x in found.items()} for found in model(images)]


def optimizer_for(model):
    return torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)


@pytest.mark.parametrize("kind", ["faster", "mask"])
def test_training_and_prediction_follow_the_cpu(kind, monkeypatch):
    # The models sample their anchors, and the two devices draw different numbers.
    randperm = torch.randperm
    monkeypatch.setattr(torch, "randperm", lambda count, device: randperm(count).to(device))
    outcomes = []
    for device in ("tpu", "cpu"):
        model = small_detector(kind).to(device)
        optimizer = optimizer_for(model)
        losses = [train_step(model, optimizer, *batch(step, device)) for step in range(5)]
        found = [predict(model.eval(), batch(step, device)[0]) for step in range(5, 8)]
        assert all(len(each["boxes"]) for pair in found for each in pair)
        outcomes.append((losses, model.cpu().state_dict(), found))
    torch.testing.assert_close(*outcomes, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", ["faster", "mask"])
def test_compiling_dies_down_as_sizes_vary(kind, steps=400):
    """Every step has new sizes. A rare case, such as a level of the pyramid with no box, is still
    a new program when it first comes, and programs that recur are promoted."""
    model = small_detector(kind).tpu()
    optimizer = optimizer_for(model)
    compiles, launches = [], []
    for step in range(steps):
        before = torch.tpu.stats()
        images, targets = batch(step, "tpu")
        train_step(model.train(), optimizer, images, targets)
        if step % 4 == 0:
            predict(model.eval(), images)
        compiles.append(torch.tpu.stats()["compiles"] - before["compiles"])
        launches.append(torch.tpu.stats()["launches"] - before["launches"])
    assert sum(compiles[-steps // 4 :]) < sum(launches[-steps // 4 :]) / 100
