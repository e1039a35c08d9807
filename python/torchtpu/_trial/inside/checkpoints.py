"""Saves and restores the models and optimizers that a script was seen to have."""

import math
from pathlib import Path

import torch

from torch_tpu import tpu
from torchtpu._trial.inside.steps import Steps


def _stateful(steps: Steps) -> list[torch.nn.Module | torch.optim.Optimizer]:
    return [*steps.models, *steps.optimizers]


def save(steps: Steps, path: Path) -> None:
    states = [each.state_dict() for each in _stateful(steps)]
    torch.save({"states": states, "random": tpu.get_rng_state()}, path)


@torch.no_grad()
def restore(steps: Steps, path: Path) -> None:
    """The script has just repeated the same steps, so what they left is spoiled first."""
    for model in steps.models:
        for tensor in model.state_dict().values():
            if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
                tensor.fill_(math.nan)
    for optimizer in steps.optimizers:
        optimizer.state.clear()
    tpu.manual_seed(1 + tpu.initial_seed() % 2**32)
    saved = torch.load(path, weights_only=False)  # this pilot wrote it
    for each, state in zip(_stateful(steps), saved["states"], strict=True):
        each.load_state_dict(state)
    tpu.set_rng_state(saved["random"])


def unowned_weights(steps: Steps) -> int:
    """How many of the optimizers' weights are in none of the models."""
    owned = {id(weight) for model in steps.models for weight in model.parameters()}
    groups = (group for optimizer in steps.optimizers for group in optimizer.param_groups)
    return sum(id(weight) not in owned for group in groups for weight in group["params"])
