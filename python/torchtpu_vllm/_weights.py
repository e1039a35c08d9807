"""Replaces a model's weights in place, as RL trainers do between rounds."""

from collections.abc import Iterable

import torch
from torch import Tensor
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.reload import layerwise

from torchtpu_vllm._runner import Runner

Weights = Iterable[tuple[str, Tensor]]


def read(runner: Runner, path: str | None) -> Weights:
    """From the model's own checkpoint, unless another is named."""
    described = runner.config.model_config
    if path is not None:
        described.model, described.revision = path, None
    loader = get_model_loader(runner.config.load_config)
    weights: Weights = loader.get_all_weights(described, runner.model)
    return weights


def load(runner: Runner, weights: Weights) -> None:
    """They are named and laid out as in a checkpoint. Each layer is put together on the host and
    then uploaded whole, which needs no program."""
    model = runner.model
    for layer in model.modules():
        layerwise.get_layerwise_info(layer).restore_device = torch.device("cpu")
    with set_current_vllm_config(runner.config):
        layerwise.initialize_layerwise_reload(model)
        try:
            model.load_weights(weights)
        finally:  # or a bad checkpoint would leave layers with no tensors
            layerwise.finalize_layerwise_reload(model, runner.config.model_config)


def copy(runner: Runner, weights: Weights) -> None:
    """They are named and laid out as this rank's parameters."""
    for name, weight in weights:
        runner.model.get_parameter(name).copy_(weight)
