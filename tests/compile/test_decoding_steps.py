"""A large compiled graph that updates state with gradients off is a program of its own."""

import pytest
import torch
from torch import nn

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


def cuts_round(function, x):
    compiled = torch.compile(function, backend="tpu")
    x = x.to("tpu")
    torch.tpu.synchronize()
    torch.tpu.reset_stats()
    result = (compiled(x + 1) * 2).cpu()
    return result, torch.tpu.stats()["cuts"]


@torch.library.custom_op("decoding_tests::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return x * 2


double.register_fake(torch.empty_like)


@torch.no_grad()
@pytest.mark.parametrize("last_op", [torch.neg, double], ids=["whole", "with another library's op"])
def test_the_work_before_and_after_it_is_kept_apart(last_op):
    def make_step(cache):
        def step(x):
            for _ in range(60):
                x = (x + cache).sin()
            cache.copy_(x)
            return last_op(x).sum()

        return step

    result, cuts = cuts_round(make_step(torch.ones(4).to("tpu")), torch.ones(4))
    torch.testing.assert_close(result, make_step(torch.ones(4))(torch.ones(4) + 1) * 2)
    assert cuts == {"step": 2, "read": 1}


def test_a_forward_pass_that_updates_running_means_is_not_one():
    model = nn.Sequential(*(nn.BatchNorm1d(4) for _ in range(12))).to("tpu")
    assert cuts_round(model, torch.randn(3, 4))[1] == {"read": 1}
