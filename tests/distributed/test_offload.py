"""FSDP2 with its weights, gradients and optimizer on the host."""

import pytest
import torch
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

from tests.distributed import training
from tests.distributed.test_training import mean_losses


class Accumulator(training.Trainer):
    def backward(self, inputs, targets, peek):
        halves = zip(inputs.chunk(2), targets.chunk(2), strict=True)
        losses = []
        for tokens, labels in halves:
            losses.append(training.loss_of(self.forward(tokens), labels) / 2)
            losses[-1].backward()
        return sum(losses).detach()


def train(pins, kind):
    model = training.make_model("llama", 2).to("tpu")
    for module in (*model.model.layers, model):
        fully_shard(module, offload_policy=CPUOffloadPolicy(pin_memory=pins))
    trainer, losses = kind(model, training.whole_share()), []
    for step in range(training.STEPS):
        if step == training.WARM_STEPS:
            torch.tpu.reset_stats()
            held = torch.tpu.memory_allocated()
        losses.append(trainer.step(step).item())
    assert all(weight.is_cpu for weight in model.parameters())
    assert torch.tpu.memory_allocated() == held
    return losses, torch.tpu.stats()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("carrier", "pins", "kind"),
    [
        ("stablehlo", False, training.Trainer),
        pytest.param("stablehlo", True, training.Trainer, marks=pytest.mark.long),
        pytest.param("gloo", False, training.Trainer, marks=pytest.mark.long),
        pytest.param("gloo", True, training.Trainer, marks=pytest.mark.long),
        pytest.param("stablehlo", True, Accumulator, marks=pytest.mark.long),
        pytest.param("gloo", True, Accumulator, marks=pytest.mark.long),
    ],
)
def test_it_gives_one_processs_losses_and_waits_for_no_gradient(ranks, carrier, pins, kind):
    results = ranks.run(2, train, pins, kind, carrier=carrier)
    expected = training.single_process_losses("llama", 2)
    assert mean_losses(losses for losses, _ in results) == pytest.approx(expected, rel=1e-4)
    steps = training.STEPS - training.WARM_STEPS
    for _, stats in results:
        assert (stats["compiles"], stats["disk_hits"], stats["fallbacks"]) == (0, 0, {})
        if kind is training.Trainer:  # transformers reads one value before the first layer
            assert stats["cuts"]["read"] == steps >= stats["cuts"]["sync"]
