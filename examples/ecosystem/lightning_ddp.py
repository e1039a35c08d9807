"""Trains a classifier with Lightning, on one device or with DDP."""

import argparse
import json

import lightning
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", default="tpu")
parser.add_argument("--devices", type=int, default=1)
parser.add_argument("--precision", default="32-true")
options = parser.parse_args()


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 2))
        self.losses: list[Tensor] = []

    def training_step(self, batch: list[Tensor]) -> Tensor:
        loss = nn.functional.cross_entropy(self.layers(batch[0]), batch[1])
        self.log("loss", loss, sync_dist=True)
        self.losses.append(loss.detach())
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 1e-2)


lightning.seed_everything(0)
inputs = torch.randn(512, 20)
model = Classifier()
trainer = lightning.Trainer(
    accelerator=options.device,
    devices=options.devices,
    precision=options.precision,
    max_steps=8,
    logger=False,
    enable_progress_bar=False,
)
trainer.fit(model, DataLoader(TensorDataset(inputs, (inputs.sum(1) > 0).long()), 32))
if trainer.is_global_zero:
    losses = [loss.item() for loss in model.losses]
    print(json.dumps({"losses": losses, "device": model.losses[0].device.type}))
