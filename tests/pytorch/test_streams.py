"""Streams and events: many names for one in-order queue."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch


def launches():
    return torch.tpu.stats()["launches"]


def test_each_thread_has_its_current_stream():
    default, side = torch.accelerator.current_stream(), torch.Stream("tpu")
    assert len({default, side, torch.Stream("tpu")}) == 3
    with side, ThreadPoolExecutor(1) as pool:
        assert torch.accelerator.current_stream() == side
        assert pool.submit(torch.accelerator.current_stream).result() == default
    assert torch.accelerator.current_stream() == default


def test_waits_do_not_cut():
    default, side = torch.accelerator.current_stream(), torch.Stream("tpu")
    with torch.tpu.set_eager_mode("fused"):
        torch.tpu.synchronize()
        before = launches()
        x = torch.ones(4, device="tpu")
        side.wait_stream(default)
        with side:
            y = x * 3
            x.record_stream(side)
        default.wait_event(side.record_event())
        assert launches() == before
        assert (y + 1).tolist() == [4] * 4
        assert launches() == before + 1


@pytest.mark.parametrize(
    "make", [lambda: torch.Stream("tpu"), lambda: torch.Stream("tpu").record_event()]
)
def test_synchronize_finishes_pending_work(make):
    x = torch.ones(4, device="tpu") * 3
    waited = make()
    waited.synchronize()
    before = launches()
    assert waited.query()
    assert x.tolist() == [3] * 4
    assert launches() == before


def test_polling_makes_progress():
    x = torch.ones(4, device="tpu") * 3
    event = torch.Stream("tpu").record_event()
    while not event.query():
        pass
    before = launches()
    assert x.tolist() == [3] * 4
    assert launches() == before


def test_timing_events_enclose_the_work():
    start, end = (torch.Event("tpu", enable_timing=True) for _ in range(2))
    start.record()
    before = launches()
    x = torch.ones(4, device="tpu") * 3
    end.record()
    assert launches() > before and x.tolist() == [3] * 4
    assert start.elapsed_time(end) == -end.elapsed_time(start) > 0
    with pytest.raises((RuntimeError, ValueError), match="enable_timing"):
        start.elapsed_time(torch.Stream("tpu").record_event())


def test_backward_crosses_streams():
    x = torch.ones(4, device="tpu", requires_grad=True)
    with torch.Stream("tpu"):
        y = x * 3
    (y * y).sum().backward()
    assert x.grad.tolist() == [18] * 4
