import pytest
import torch
from torch import nn

from torchtpu._serving.replay import Replay, tensors_of


def counted(model, cache, calls):
    def step(pair):
        calls.append(None)
        rows, x = pair
        return cache.index_put_((rows,), model(x) * model.factor).sum(0)

    return step


def small_model(device):
    torch.manual_seed(0)
    model = nn.Linear(3, 4).to(device)
    model.factor = torch.arange(4.0).to(device)
    return model, torch.zeros(6, 4).to(device)


@torch.no_grad()
def test_the_function_runs_once_for_each_shape_and_still_writes_its_state():
    (model, cache), calls, twin = small_model("tpu"), [], counted(*small_model("cpu"), [])
    replay = Replay(counted(model, cache, calls), [*tensors_of(model), cache])
    for rows in ([0], [3], [1, 2], [5], [4, 0]):
        pair = torch.tensor(rows), torch.randn(len(rows), 3)
        torch.testing.assert_close(replay([x.to("tpu") for x in pair]).cpu(), twin(pair))
    assert len(calls) == 2


@torch.no_grad()
def test_a_function_with_other_state_is_run_each_time():
    (model, cache), twin = small_model("tpu"), counted(*small_model("cpu"), [])
    replay = Replay(counted(model, cache, []), tensors_of(model))
    for rows in ([0], [3], [1]):
        pair = torch.tensor(rows), torch.randn(1, 3)
        torch.testing.assert_close(replay([x.to("tpu") for x in pair]).cpu(), twin(pair))


@torch.no_grad()
@pytest.mark.parametrize(
    "change",
    [
        lambda weight: setattr(weight, "data", weight.data + 1),
        lambda weight: weight.t_(),
        lambda weight: weight.resize_(3, 2)[2].fill_(1),
    ],
    ids=["another storage", "other strides", "a larger storage"],
)
def test_a_function_that_remakes_its_state_is_run_each_time(change):
    def results(device, wrap):
        weight = torch.arange(4.0).view(2, 2).to(device)
        function = wrap(lambda x: (change(weight), x * weight[1])[1], [weight])
        return [*(function(torch.ones(2).to(device)).cpu() for _ in range(3)), weight.cpu()]

    torch.testing.assert_close(results("tpu", Replay), results("cpu", lambda each, _: each))
