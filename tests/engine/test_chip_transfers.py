"""What passes between the host and a chip. These run where the strict plugin poses as one."""

import copy
import ctypes
import gc

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.posing import controls, is_posing
from torchtpu._serving import steps

pytestmark = pytest.mark.skipif(not is_posing(), reason="`make test-posed` runs it")


@pytest.fixture
def plugin():
    torch.tpu.init()
    torch.tpu.synchronize()
    yield controls()
    controls().strict_plugin_fail_call(0, None)
    controls().strict_plugin_set_extra_bytes(ctypes.c_int64(0))


def counts(plugin):
    names = ("uploads", "blocking_uploads", "reads", "waits")
    return torch.tensor([getattr(plugin, f"strict_plugin_{name}")() for name in names])


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mix, self.head = nn.Embedding(50, 16), nn.Linear(3, 16), nn.Linear(16, 5)
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)

    def forward(self, tokens, features, labels):
        logits = self.head(self.layer(self.embed(tokens) + self.mix(features)))
        return nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def trainer(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-4)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    def step(batch):
        loss = model(*batch)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def test_a_steady_step_of_varying_length_uploads_each_input_once_and_reads_nothing(plugin):
    torch.manual_seed(0)
    model = Tagger()
    on_device, on_host = trainer(copy.deepcopy(model).to("tpu")), trainer(model)
    losses, expected = [], []
    for number, length in enumerate([31, 30, 29, 28, 27, 26, 25, 24, 21, 32, 23]):
        batch = (
            torch.randint(50, (4, length)),
            torch.randn(4, length, 3),
            torch.randint(5, (4, length)),
        )
        pinned = [x.pin_memory() for x in batch]
        start = counts(plugin)
        moved = [x.to("tpu", non_blocking=True) for x in pinned]
        moving = counts(plugin) - start
        losses.append(on_device(moved))
        uploads, blocking, reads, _ = (counts(plugin) - start).tolist()
        expected.append(on_host(batch))
        assert not moving[1:].any()
        if number >= 6:
            assert (uploads - blocking, reads) == (len(batch), 0)
            assert blocking <= 1  # the scalars
    assert_close(torch.stack([loss.cpu() for loss in losses]), torch.stack(expected))


def test_an_upload_that_waits_for_its_padding_is_a_whole_tensor(plugin, set_bounds):
    set_bounds("eager")
    for length in (9, 10, 11, 12):
        torch.ones(2, 1, 1, length, dtype=torch.int16).to("tpu").sum().item()
    source = torch.arange(26, dtype=torch.int16).view(2, 1, 1, 13)
    expected, start = source.clone(), counts(plugin)
    x, untouched = source.to("tpu"), source.to("tpu")
    source.zero_()
    assert torch.equal(x.cpu(), expected) and torch.equal(counts(plugin), start)
    assert x.sum().item() == expected.sum()
    set_bounds("off")
    assert torch.equal((x * untouched).cpu(), expected * expected)
    assert torch.equal(x.add_(1).cpu(), expected + 1)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64])
def test_pinned_memory_outlives_its_tensor_until_the_upload_ends(plugin, dtype):
    gc.collect()
    source = torch.arange(4096.0, dtype=torch.float64).view(2, 2, 2, 2, 256).pin_memory()
    expected, start = source.to(dtype).clone(), counts(plugin)
    x = source.to("tpu", dtype, non_blocking=True)
    assert (counts(plugin) - start).tolist() == [1, 0, 0, 0]
    del source
    others = [torch.zeros(4096, dtype=torch.float64).pin_memory() for _ in range(4)]
    assert torch.equal(x.cpu(), expected) and len(others) == 4


@pytest.mark.parametrize(
    "wait",
    [
        lambda other: torch.tpu.synchronize(),
        lambda other: torch.tpu.current_stream().record_event().synchronize(),
        lambda other: other.cpu(),
        lambda other: torch.ones(2).to("tpu"),
    ],
)
def test_pinned_memory_may_be_reused_after_what_would_wait_on_cuda(plugin, wait):
    other = torch.ones(2).to("tpu")
    source = torch.ones(2, 2, 2, 2, 8, dtype=torch.float64).pin_memory()
    x = source.to("tpu", non_blocking=True)
    wait(other)
    source.zero_()
    assert x.cpu().eq(1).all()


@pytest.mark.parametrize("later_launches", [3, 100])
def test_synchronize_never_forgets_a_failed_launch(plugin, later_launches):
    x = torch.ones(4).to("tpu")
    with torch.tpu.set_eager_mode("strict"):
        x.cos().cpu(), x.sin().cpu()
        plugin.strict_plugin_fail_call(1, b"completion")
        x.cos()
        others = [x.sin() for _ in range(later_launches)]
        with pytest.raises(RuntimeError, match="injected failure"):
            torch.tpu.synchronize()
        torch.tpu.synchronize()
    assert_close(others[-1].cpu(), torch.ones(4).sin())


def test_a_failure_that_a_read_raised_is_not_raised_again(plugin):
    x = torch.ones(4).to("tpu")
    plugin.strict_plugin_fail_call(1, b"completion")
    with pytest.raises(RuntimeError, match="injected failure"):
        x.cos().cpu()
    torch.tpu.synchronize()


def test_synchronize_waits_for_uploads(plugin):
    plugin.strict_plugin_fail_call(1, b"arrival")
    torch.ones(1, 1, 1, 1, 1, 2).to("tpu")
    with pytest.raises(RuntimeError, match="injected failure"):
        torch.tpu.synchronize()


def test_free_memory_counts_what_the_device_reports_and_temporaries(plugin, no_garbage):
    torch.tpu.empty_cache()
    torch.tpu.reset_peak_memory_stats()
    free, total = torch.tpu.mem_get_info()
    room = steps.bytes_for_cache(0.5)
    plugin.strict_plugin_set_extra_bytes(ctypes.c_int64(1 << 30))
    assert (1 << 30) - torch.tpu.memory_reserved() <= free - torch.tpu.mem_get_info()[0] <= 1 << 31
    assert steps.bytes_for_cache(0.5) <= min(room, total // 2 - (1 << 30))

    x = torch.ones(1024, 4).to("tpu")
    before = torch.tpu.mem_get_info()[0]
    ((x @ x.T).softmax(0) @ x).sum().item()
    assert before - torch.tpu.mem_get_info()[0] >= 1024 * 1024 * 4
    torch.tpu.empty_cache()
    assert before - torch.tpu.mem_get_info()[0] < 1024 * 1024
