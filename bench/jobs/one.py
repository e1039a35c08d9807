"""Runs one job on one contender, and prints its numbers and counts as JSON."""

import json
import sys
from typing import Any

import torch

from bench import worker
from bench.jobs.programs import JOBS


def run(name: str, contender: str) -> dict[str, Any]:
    if contender == "google":
        worker.open_google("fused")
    torch.manual_seed(0)
    device = "tpu" if contender in ("ours", "google") else "cpu"
    prepare = torch.compile if contender == "inductor" else lambda model: model
    figures: dict[str, Any] = {"numbers": JOBS[name](device, prepare)}
    if contender == "ours":
        figures["stats"] = torch.get_device_module("tpu").stats()
    return figures


if __name__ == "__main__":
    with worker.for_the_run:
        print(json.dumps(run(*sys.argv[1:])))
