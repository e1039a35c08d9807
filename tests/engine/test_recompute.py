"""A training step that would not fit computes some of its forward pass again, and is the same."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

from tests.distributed.test_posed_slice import start_slice
from tests.posing import controls, leave_room_for, posing_as, strict_cpu
from torch_tpu import _core

pytestmark = [pytest.mark.not_strict, pytest.mark.slow, pytest.mark.needs("recompute")]

LAYERS, ROWS, WIDTH, WIDENING = 8, 4096, 16, 8
HIDDEN_BYTES = 4 * ROWS * WIDTH * WIDENING  # a layer saves about two of these
PLENTY = 1000


class Layer(nn.Sequential):
    def __init__(self, dropout):
        hidden = WIDENING * WIDTH
        widen, narrow = nn.Linear(WIDTH, hidden), nn.Linear(hidden, WIDTH)
        super().__init__(nn.BatchNorm1d(WIDTH), widen, nn.GELU(), nn.Dropout(dropout), narrow)

    def forward(self, x):
        return x + super().forward(x)


def make_model(device, dropout=0.0):
    torch.manual_seed(0)
    return nn.Sequential(*(Layer(dropout) for _ in range(LAYERS))).to(device)


def train(model, room=PLENTY, rows=(ROWS, ROWS), forward=None):
    """The room is in hidden arrays. Gives the losses and the model's last state."""
    device = next(model.parameters()).device
    if device.type == "tpu":
        torch.tpu.synchronize()
        _core.call("tt_clear_programs")
        torch.tpu.reset_stats()
        leave_room_for(room * HIDDEN_BYTES)
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.01), []
    for count in rows:
        x = torch.linspace(0, 900, count * WIDTH).sin().view(count, WIDTH).to(device)
        loss = (forward or model)(x).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, model.state_dict()


def recomputing_launches():
    return torch.tpu.stats()["recomputing_launches"]


def text_of_step(room):
    with torch.tpu.capture() as programs:
        assert_close(train(make_model("tpu"), room), train(make_model("cpu")), check_device=False)
    return max((program.stablehlo() for program in programs), key=len)


def in_a_process(run_script, function, settings):
    script = f"""
        import tests.quick_compiles, {__name__}
        tests.quick_compiles.use_quick_compiles()
        {__name__}.{function.__name__}()
    """
    return run_script(script, PYTHONPATH=Path(__file__).parents[2], **settings)


def with_less_and_less_room():
    products = []
    for room in (PLENTY, 15, 10):
        products.append(text_of_step(room).count("stablehlo.dot_general"))
        assert recomputing_launches() == 2 * (room < PLENTY)
    assert products[0] < products[1] < products[2] <= products[0] + 2 * LAYERS

    roomy = train(make_model("tpu", 0.3)), torch.rand(4, device="tpu")
    tight = train(make_model("tpu", 0.3), 12), torch.rand(4, device="tpu")
    assert recomputing_launches() == 2
    assert_close(tight, roomy)

    _core.disable(["recompute"])
    with pytest.raises(torch.OutOfMemoryError):
        train(make_model("tpu"), 10)


def test_no_more_is_recomputed_than_must_be_and_the_random_numbers_are_the_same(run_script):
    errors = in_a_process(run_script, with_less_and_less_room, strict_cpu()).stderr
    assert errors.count("a second time") == 1


def padded_and_compiled():
    rows = [ROWS - 10 * i for i in range(7)]
    right = train(make_model("cpu"), rows=rows)
    assert_close(train(make_model("tpu"), 12, rows), right, check_device=False)
    assert recomputing_launches() == len(rows) > torch.tpu.stats()["compiles"]

    model = make_model("tpu")
    ours = train(model, 12, forward=torch.compile(model, backend="tpu"))
    assert_close(ours, train(make_model("cpu")), check_device=False)
    assert recomputing_launches() == 2


@pytest.mark.long
def test_padded_and_compiled_steps_recompute_too(run_script):
    in_a_process(run_script, padded_and_compiled, strict_cpu())


def as_a_tpu():
    controls().strict_plugin_ignore_temporaries()
    assert "pinned_host" not in text_of_step(9) and recomputing_launches() == 2
    assert "pinned_host" in text_of_step(4.75)


def test_a_tpu_keeps_inputs_on_the_host_where_recomputing_is_not_enough(run_script):
    in_a_process(run_script, as_a_tpu, posing_as("v6e"))


def sharded():
    controls().strict_plugin_ignore_temporaries()
    model = make_model("tpu")
    for module in (*model, model):
        fully_shard(module)
    losses, _ = train(model, PLENTY if dist.get_rank() else 9, [ROWS] * 3)
    return losses, recomputing_launches()


def test_ranks_recompute_together_though_only_one_is_short_of_room(tmp_path):
    ranks = start_slice(tmp_path, "v6e", 2)
    try:
        results = ranks.run(2, sharded, carrier="auto")
    finally:
        ranks.stop()
    for losses, count in results:
        assert losses == pytest.approx(train(make_model("cpu"), rows=[ROWS] * 3)[0], rel=1e-4)
        assert count == 3
