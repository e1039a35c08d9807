"""Copies to the host that the host does not wait for, and the offloading that is built on them."""

import copy
import json
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.autograd.graph import save_on_cpu
from torch.testing import assert_close

from tests.posing import posing_as


def begin_copy(x, **options):
    return torch.empty(x.shape, pin_memory=True, **options).copy_(x, non_blocking=True)


def doubled(*shape):
    x = torch.randn(shape)
    return x.to("tpu") * 2, x * 2


def record_and_wait():
    event = torch.tpu.Event()
    event.record()
    event.synchronize()


def poll():
    while not torch.tpu.current_stream().query():
        pass


WAITS = {
    "synchronize": torch.tpu.synchronize,
    "event": record_and_wait,
    "query": poll,
    "read": lambda: torch.ones(1, device="tpu").item(),
    "upload": lambda: torch.ones(1).to("tpu"),
}


@pytest.mark.parametrize("wait", WAITS)
def test_a_copy_has_its_value_after_any_wait(mode, wait):
    x, expected = doubled(3, 4)
    host = begin_copy(x)
    x.add_(1)
    WAITS[wait]()
    assert_close(host, expected)


def test_a_copy_launches_nothing_and_comes_back_without_a_wait():
    x, expected = doubled(3, 4)
    torch.tpu.reset_stats()
    back = begin_copy(x).to("tpu", non_blocking=True)
    assert torch.tpu.stats()["launches"] == 0
    assert_close(back.cpu(), expected)


def test_a_conversion_can_be_read_at_once():
    x, expected = doubled(3, 4)
    assert_close(x.to("cpu", non_blocking=True), expected)


@pytest.mark.parametrize("view", [torch.t, lambda x: x[1:, ::2], lambda x: x[0, 0].expand(2, 3)])
def test_views_and_other_dtypes(view):
    x, expected = doubled(3, 4)
    hosts = [begin_copy(view(x), dtype=dtype) for dtype in (torch.float32, torch.bfloat16)]
    torch.tpu.synchronize()
    assert_close(hosts, [view(expected), view(expected).bfloat16()])


@pytest.mark.parametrize(
    "upload",
    [
        lambda x, device: x[1].to(device, non_blocking=True),
        lambda x, device: x[:, 1].to(device, non_blocking=True),
        lambda x, device: x.to(device, torch.float16, non_blocking=True),
        lambda x, device: torch.zeros(4, device=device)[1:].copy_(x[1, 1], non_blocking=True),
        lambda x, device: x.to(device),
    ],
)
def test_any_upload_of_a_copy_follows_it(upload):
    x, expected = doubled(3, 4)
    assert_close(upload(begin_copy(x), "tpu").cpu(), upload(expected, "cpu"))


def test_copies_of_the_same_memory_keep_their_order():
    (first, expected), (second, row) = doubled(3, 4), doubled(4)
    host = torch.ones(3, 4).pin_memory()
    earlier = host.to("tpu", non_blocking=True)
    host.copy_(first, non_blocking=True)
    host[1].copy_(second, non_blocking=True)
    expected[1] = row
    assert_close((earlier.cpu(), host), (torch.ones(3, 4), expected))


def test_a_padded_value_arrives_without_its_padding():
    for length in (5, 6, 7, 3):
        x = torch.randn(2, length, 3)
        marked = x.to("tpu")
        torch.tpu.mark_dynamic(marked, 1, max=8)
        host = begin_copy(marked.sin())
        torch.tpu.synchronize()
        assert_close(host, x.sin())


def test_a_copy_that_nobody_holds_keeps_nothing(no_garbage):
    x, _ = doubled(256, 256)
    torch.tpu.synchronize()
    torch.tpu.empty_cache()
    before = torch.tpu.memory_reserved()
    begin_copy(x + 1)
    begin_copy(x)
    del x
    torch.tpu.synchronize()
    torch.tpu.empty_cache()
    assert torch.tpu.memory_reserved() == before - 256 * 256 * 4


def make_model(layers, width):
    torch.manual_seed(0)
    return nn.Sequential(
        *(
            nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.LayerNorm(width))
            for _ in range(layers)
        )
    )


def train(model, x, saving, steps):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(steps):
        with saving():
            loss = (model(x) - x).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.detach()


@pytest.mark.parametrize("pins", [False, True])
def test_saving_on_the_host_gives_the_cpus_weights_and_reads_nothing(pins):
    model, x = make_model(2, 8), torch.randn(6, 8)
    ours = copy.deepcopy(model).to("tpu")
    list(train(model, x, save_on_cpu, 3))
    for _ in train(ours, x.to("tpu"), lambda: save_on_cpu(pins), 3):
        stats = torch.tpu.stats()
        torch.tpu.reset_stats()
    assert (stats["cuts"], stats["compiles"]) == ({"step": 1}, 0)
    assert_close(ours.cpu().state_dict(), model.state_dict())


ON_A_SMALL_DEVICE = """
import contextlib, json, torch
from tests.engine import test_offload
from tests.posing import controls

x = torch.randn(4096, 32, generator=torch.Generator().manual_seed(0))
model = test_offload.make_model(48, 32)
expected = list(test_offload.train(model, x, contextlib.nullcontext, 6))
model, x, steps = test_offload.make_model(48, 32).to("tpu"), x.to("tpu"), []
for loss in test_offload.train(model, x, torch.autograd.graph.save_on_cpu, 6):
    steps.append({"loss": loss.item(), "cpu": expected[len(steps)].item(), **torch.tpu.stats()})
    steps[-1]["peak"] = torch.tpu.max_memory_reserved()
    torch.tpu.reset_stats()
print(json.dumps(steps))
"""


@pytest.mark.not_strict
@pytest.mark.slow
def test_a_step_whose_activations_exceed_the_device_trains(run_script):
    """It saves 48 MiB, and the device has 32."""
    settings = posing_as("v6e") | {"STRICT_PLUGIN_MEMORY_BYTES": 32 << 20}
    root = Path(__file__).parents[2]
    steps = json.loads(run_script(ON_A_SMALL_DEVICE, PYTHONPATH=root, **settings).stdout)
    assert [x["loss"] for x in steps] == pytest.approx([x["cpu"] for x in steps], rel=1e-4)
    assert steps[-1]["peak"] < 8 << 20
    for step in steps[2:]:
        assert step["compiles"] == 0 and step["cuts"] == steps[-1]["cuts"]
        assert set(step["cuts"]) == {"offload", "step"}
