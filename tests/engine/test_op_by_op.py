"""Steps that keep differing in their ops stop compiling, and steady ones are still one launch."""

import pytest
import torch

from torch_tpu import _core


@pytest.fixture(autouse=True)
def nothing_compiled():
    _core.library().tt_clear_programs()


def step(passes, device):
    """Its cost, and the gradient of a loop in Python."""
    weight = (torch.arange(9.0).view(3, 3) / 9 - 0.4).to(device).requires_grad_()
    x = torch.ones(2, 3).to(device)
    before = torch.tpu.stats()
    for _ in range(passes):
        x = (x @ weight + 1).tanh()
    gradient = torch.autograd.grad(x.sum(), weight)[0].cpu()
    return {
        name: torch.tpu.stats()[name] - before[name] for name in ("compiles", "launches")
    }, gradient


def cost_of(passes):
    cost, gradient = step(passes, "tpu")
    torch.testing.assert_close(gradient, step(passes, "cpu")[1])
    return cost


def start_a_storm():
    assert [cost_of(passes)["launches"] for passes in range(12, 16)] == [1] * 4
    assert cost_of(16)["launches"] > 64


@pytest.mark.needs("op_by_op")
def test_new_numbers_of_passes_stop_compiling():
    start_a_storm()
    assert not any(cost_of(passes)["compiles"] for passes in range(17, 31))
    assert cost_of(13) == {"compiles": 0, "launches": 1}


@pytest.mark.needs("op_by_op")
def test_a_step_that_has_become_steady_is_one_launch_again():
    start_a_storm()
    assert [cost_of(20)["launches"] == 1 for _ in range(4)] == [False, False, True, True]


@pytest.mark.needs("op_by_op")
def test_steps_that_recur_in_turn_earn_their_programs():
    start_a_storm()
    costs = [cost_of(passes) for _ in range(40) for passes in (17, 18)]
    assert costs[10]["launches"] > 64
    assert costs[-2:] == [{"compiles": 0, "launches": 1}] * 2


def test_one_steady_loop_after_another_is_compiled():
    assert {cost_of(passes)["launches"] for passes in range(12, 20) for _ in range(2)} == {1}
