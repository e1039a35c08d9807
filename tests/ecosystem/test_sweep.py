"""The sweep of architectures lets only the CPU decide which models are left out."""

import pytest
import torch
from torch import nn

from tests.ecosystem import sweep


class Noisy(nn.Linear):
    def __init__(self, noisy_device):
        super().__init__(2, 2)
        self.noisy_device = noisy_device

    def forward(self, x):
        y = super().forward(x)
        return y + torch.randn_like(y) if x.device.type == self.noisy_device else y


@pytest.mark.parametrize(
    ("device", "is_compared", "cause"), [("cpu", False, "random"), ("tpu", True, "differs")]
)
def test_a_model_is_left_out_only_if_the_cpu_draws_numbers(monkeypatch, device, is_compared, cause):
    candidate = "base", Noisy(device), {"x": torch.ones(1, 2)}
    monkeypatch.setattr(sweep.small_models, "candidates", lambda name: [candidate])
    monkeypatch.setattr(sweep.quick_compiles, "use_quick_compiles", lambda: None)
    result = {"runs_on_cpu": False}
    sweep.try_one("transformers", "noisy", result.update)
    assert result["runs_on_cpu"] == is_compared and cause in result["cause"]
