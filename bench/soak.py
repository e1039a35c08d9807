"""Long runs, after which memory, open files and threads must be flat."""

import argparse
import os
import random
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

from torch_tpu import tpu

QUARTERS = 4
MAX_GROWTH = 1.02  # from the third quarter to the fourth; the caches fill before that


def training() -> Callable[[int], object]:
    """Its learning rate, a factor in its loss and its length change at each step."""
    layers = nn.Embedding(100, 32), nn.LayerNorm(32), nn.Dropout(), nn.Linear(32, 100)
    model = nn.Sequential(*layers).to("tpu")
    optimizer = torch.optim.AdamW(model.parameters())

    def step(number: int) -> None:
        optimizer.param_groups[0]["lr"] = 1e-3 / (1 + number / 1000)
        ids = torch.randint(100, (4, random.randint(8, 256))).to("tpu")
        loss = nn.functional.cross_entropy(model(ids).flatten(0, 1), ids.flatten())
        (loss * random.uniform(0.5, 1)).backward()
        optimizer.step()
        optimizer.zero_grad()
        if number % 10 == 0 and not loss.isfinite():
            raise SystemExit(f"The loss at step {number} is {loss.item()}.")

    return step


def shapes() -> Callable[[int], object]:
    def step(number: int) -> None:
        x = torch.randint(3, (2 + number // 400, 2 + number % 400)).float()  # so sums are exact
        torch.testing.assert_close((x.to("tpu") @ x.T.to("tpu")).sum(0).cpu(), (x @ x.T).sum(0))

    return step


def usage() -> dict[str, float]:
    tpu.synchronize()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return {
        "MiB": pages * os.sysconf("SC_PAGESIZE") / 2**20,
        "mappings": len(Path("/proc/self/maps").read_text().splitlines()),
        "files": len(os.listdir("/proc/self/fd")),
        "threads": len(os.listdir("/proc/self/task")),
    }


def main() -> int:
    runs = {"training": (training, 100_000), "shapes": (shapes, 5_000)}
    parser = argparse.ArgumentParser("python -m bench.soak", description=__doc__)
    parser.add_argument("run", choices=runs, nargs="?", default="training")
    build, count = runs[parser.parse_args().run]
    random.seed(0)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TORCH_TPU_CACHE_DIR"] = folder
        step, usages = build(), []
        for number in range(count):
            step(number)
            if (number + 1) % (count // QUARTERS) == 0:
                usages.append(usage())
                figures = ", ".join(f"{value:.0f} {name}" for name, value in usages[-1].items())
                print(
                    f"after {number + 1}: {figures}, {tpu.stats()['compiles']} compiles", flush=True
                )
    grown = [name for name, value in usages[-1].items() if value > MAX_GROWTH * usages[-2][name]]
    print(f"Still growing: {', '.join(grown)}" if grown else "Flat.")
    return len(grown)


if __name__ == "__main__":
    sys.exit(main())
