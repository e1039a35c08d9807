"""The experts and adapters that both engines share, against plain loops on the CPU."""

import functools

import pytest
import torch
from torch.nn import functional

from torch_tpu import tpu
from torchtpu._serving import adapters, experts


@pytest.mark.parametrize("weighs_inputs", [False, True])
def test_experts_sum_each_tokens_choices_on_this_rank(weighs_inputs):
    torch.manual_seed(0)
    states, weights = torch.randn(9, 8), torch.rand(9, 2)
    up, down, chosen = torch.randn(4, 12, 8), torch.randn(4, 8, 6), torch.randint(-1, 3, (9, 2))
    expected = torch.zeros(9, 8)
    for token, choice in (chosen >= 0).nonzero():
        expert, weight = chosen[token, choice], weights[token, choice]
        gate, value = (up[expert] @ states[token] * (weight if weighs_inputs else 1)).chunk(2)
        expected[token] += (
            down[expert] @ (functional.silu(gate) * value) * (weighs_inputs or weight)
        )
    first, second = (functools.partial(experts.project, x.to("tpu")) for x in (up, down))
    mixture = experts.Experts(
        4, first, experts.activation_named("silu", True), second, weighs_inputs
    )
    found = mixture.mix(*(x.to("tpu") for x in (states, weights, chosen)))
    torch.testing.assert_close(found.cpu(), expected, atol=1e-4, rtol=1e-5)


def test_an_adapter_loads_with_no_compile_and_its_nan_reaches_only_its_own_tokens():
    torch.manual_seed(0)
    pair = adapters.Pair(3, 4, 8, 6, torch.float32)
    matrices = [(torch.randn(rank, 8), torch.randn(6, rank)) for rank in (4, 2, 3)]
    matrices[2][1][0, 0] = torch.inf
    adapters.fill(1, [(pair, *matrices[0])])
    compiles = tpu.stats()["compiles"]
    for slot, each in enumerate(matrices):
        adapters.fill(slot, [(pair, *each)])
    assert tpu.stats()["compiles"] == compiles
    x, y = torch.randn(4, 8), torch.randn(4, 6)
    found = adapters.added(y.to("tpu"), x.to("tpu"), [pair], torch.arange(4).to("tpu")).cpu()
    for token, (down, up) in enumerate(matrices[:2], 1):
        y[token] += up @ down @ x[token]
    torch.testing.assert_close(found[:3], y[:3])
    assert found[3].isnan().all()
