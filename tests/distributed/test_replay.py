"""A served step under tensor parallelism, whose Python must run once despite its collectives."""

import pytest
import torch
import torch.distributed as dist

from torchtpu._serving.replay import Replay

pytestmark = [pytest.mark.slow, pytest.mark.not_strict]


def layer(x, weight, cache, add_up):
    partial = x @ weight
    add_up(partial)
    cache.add_(partial.sum(0))
    return partial.tanh() + cache


def read_through_a_view(x, weight, cache, add_up):
    partial = x @ weight
    view = partial.t()
    add_up(partial)
    return view.t() + cache


def written_through_a_view(x, weight, cache, add_up):
    row = cache[1:]
    add_up(partial := x @ weight)
    row.add_(partial[0, 1:])
    return partial + cache


def check_replay(function, python_runs):
    torch.manual_seed(0)
    weight, cache = torch.randn(3, 4), torch.zeros(4)
    state, calls = [(weight * (1 + dist.get_rank())).to("tpu"), cache.to("tpu")], []

    def step(x):
        calls.append(None)
        return function(x, *state, dist.all_reduce)

    replay = Replay(step, state)
    with torch.no_grad():
        for x in torch.randn(4, 2, 3):
            expected = function(x, weight, cache, lambda partial: partial.mul_(3))
            torch.testing.assert_close(replay(x.to("tpu")).cpu(), expected)
    torch.testing.assert_close(state[1].cpu(), cache)
    assert python_runs is None or len(calls) == python_runs


@pytest.mark.parametrize(
    ("function", "python_runs"),
    [(layer, 1), (read_through_a_view, None), (written_through_a_view, None)],
)
def test_a_function_with_collectives_is_replayed(ranks, function, python_runs):
    ranks.check(2, check_replay, function, python_runs)
