"""Trains a small CNN on the device, and converts it for LiteRT."""

import json

import litert_torch
import torch
from torch import nn

torch.manual_seed(0)
layers = nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(288, 2)
model = nn.Sequential(*layers).to("tpu")
optimizer = torch.optim.SGD(model.parameters(), 0.05)
for images in torch.randn(20, 16, 1, 8, 8).to("tpu"):
    nn.functional.cross_entropy(model(images), (images.sum((1, 2, 3)) > 0).long()).backward()
    optimizer.step()
    optimizer.zero_grad()

sample = torch.randn(1, 1, 8, 8)
on_device = model.eval()(sample.to("tpu")).tolist()
converted = litert_torch.convert(model.cpu(), (sample,))
print(json.dumps({"device": on_device[0], "litert": converted(sample)[0].tolist()}))
