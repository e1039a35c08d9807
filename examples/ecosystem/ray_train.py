"""Trains a classifier with Ray Train on the four chips of a v6e-4. Read docs/ecosystem.md first: by
default Ray asks cloud metadata servers about the machine."""

import argparse
import json
import tempfile
from pathlib import Path

import ray.train.torch
import torch
from torch import nn


def train(result: Path, target: str | None) -> None:
    torch.manual_seed(0)
    model = ray.train.torch.prepare_model(
        nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 2))
    )
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    device, rank = ray.train.torch.get_device(), ray.train.get_context().get_world_rank()

    def step(inputs: torch.Tensor) -> float:
        labels = (inputs.sum(1) > 0).long()
        loss = nn.functional.cross_entropy(model(inputs.to(device)), labels.to(device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    batches = torch.randn(8, 4, 32, 20)[:, rank]
    report = {"losses": [step(inputs) for inputs in batches], "device": device.type}
    if target and device.type == "tpu":
        with torch.tpu.capture() as programs:
            step(batches[0])
        estimates = [program.compile_for(target) for program in programs if rank == 0]
        report["collectives"] = sum(estimate.collectives for estimate in estimates)
    if rank == 0:
        result.write_text(json.dumps(report))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="tpu")
    parser.add_argument("--compile-for", help="also compile one step for a target such as v6e-4")
    options = parser.parse_args()
    on_tpu = options.device == "tpu"
    chips = {"use_tpu": True, "accelerator_type": "TPU-V6E", "topology": "2x2"} if on_tpu else {}
    ray.init(num_cpus=6, resources={"TPU": 4}, include_dashboard=False)
    each = {"CPU": 1, "TPU": int(on_tpu)}
    scaling = ray.train.ScalingConfig(num_workers=4, resources_per_worker=each, **chips)
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result")
        ray.train.torch.TorchTrainer(
            lambda: train(result, options.compile_for), scaling_config=scaling
        ).fit()
        print(result.read_text())
