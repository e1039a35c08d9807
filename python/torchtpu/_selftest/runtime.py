"""What the runtime assumes of a PJRT plugin, and no compiler can confirm: transfers, donation, late
errors, padding, running out of memory, and loading a program from the disk cache."""

import functools
from collections.abc import Callable

import torch
from torch import nn
from torch.testing import assert_close

from torch_tpu import tpu
from torchtpu._selftest import Checks, Finding

_DTYPES = (
    *(torch.bool, torch.uint8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64),
)


def _require(condition: object, failure: str) -> None:
    if not condition:
        raise AssertionError(failure)


def _require_raises(kind: type[Exception], work: Callable[[], object]) -> None:
    """The device must go on working."""
    kept = torch.ones(3).to("tpu")
    try:
        _held = work()
        tpu.synchronize()
    except kind:
        assert_close((kept + 1).cpu(), torch.full([3], 2.0))
    else:
        raise AssertionError(f"there was no {kind.__name__}")


def _describe_the_device() -> Finding:
    device = tpu.get_device_properties()
    facts = {"platform": device.platform, "kind": device.name, "bytes": device.total_memory}
    place = "a TPU" if device.platform == "tpu" else f"not a TPU: the platform is {device.platform}"
    return facts | {"pjrt": device.pjrt_version, "summary": f"{device.name}, {place}"}


def _transfers_keep_the_order_of_elements() -> None:
    for shape in ((), (0, 3), (5,), (300, 2), (2, 3, 129), (64, 3, 7, 7)):
        for dtype in _DTYPES:
            x = torch.randint(100, shape).to(dtype)
            assert_close(x.to("tpu").cpu(), x, rtol=0, atol=0)
        assert_close((x.to("tpu") * 2).cpu(), x * 2, rtol=0, atol=0)


def _donation_spares_copies() -> None:
    x = torch.zeros(512, 512).to("tpu")
    copy = x.clone()
    for _ in range(40):
        x += 1
        tpu.current_stream().query()  # launches, and does not wait
    assert_close((x.cpu(), copy.cpu()), (torch.full(x.shape, 40.0), torch.zeros(x.shape)))


def _uploads_from_pinned_memory_arrive() -> None:
    rows = torch.randn(8, 1 << 18)
    moved = [row.pin_memory().to("tpu", non_blocking=True) for row in rows]
    assert_close(torch.stack(moved).cpu(), rows, rtol=0, atol=0)


def _a_write_sees_none_of_its_own_results() -> None:
    """XLA's CPU compiler gets this wrong without a rewrite that no other compiler gets."""
    results = []
    for device in ("tpu", "cpu"):
        turned, shifted = (torch.arange(12.0).to(device) for _ in range(2))
        turned[:9].view(3, 3).copy_(turned[:9].view(3, 3).t().clone())
        shifted.view(6, 2)[1:] = shifted[:10].view(5, 2).clone()
        results.append(torch.stack([turned, shifted.neg_()]).cpu())
    assert_close(results[0], results[1], rtol=0, atol=0)


def _moving_keeps_bits() -> None:
    """The same holds for this. As bfloat16 these are subnormal numbers and NaNs."""
    bits = torch.tensor([3, 0x7FC1, -5, 64], dtype=torch.int16)
    x = bits.view(torch.bfloat16).to("tpu")
    moved = torch.cat([x, x.flip(0)]).cpu().view(torch.int16)
    assert_close(moved, torch.cat([bits, bits.flip(0)]))


def _a_tensor_has_one_value() -> None:
    """Fails if the compiler fuses across the barrier that keeps a product apart from its users."""
    scores = torch.randn(4, 8).index_fill_(0, torch.tensor(1), torch.finfo().min)
    assert_close((scores.to("tpu") * 0.3).softmax(-1).cpu(), (scores * 0.3).softmax(-1))


def _padding_never_shows() -> None:
    for length in (70, 67, 90, 101, 65):
        x = torch.randn(3, length)
        results = [each.softmax(1).cumsum(1).mean(0).cpu() for each in (x.to("tpu"), x)]
        assert_close(results[0], results[1], rtol=1e-4, atol=0)


def _random_numbers_repeat() -> None:
    draws = []
    for mode in ("fused", "strict"):
        torch.manual_seed(0)
        with tpu.set_eager_mode(mode):
            draws.append(torch.rand(100_000, device="tpu").cpu())
    assert_close(draws[0], draws[1], rtol=0, atol=0)
    assert_close(draws[0].histc(10, 0, 1), torch.full([10], 1e4), rtol=0.05, atol=0)


def _losses(device: str, compiles: bool = False) -> list[float]:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 5)).to(device)
    forward = torch.compile(model, backend="tpu") if compiles else model
    optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-2), []
    for inputs in torch.randn(6, 32, 20):
        labels = inputs[:, :5].argmax(1).to(device)
        loss = nn.functional.cross_entropy(forward(inputs.to(device)), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def _trains(mode: str) -> None:
    with tpu.set_eager_mode("fused" if mode == "compiled" else mode):
        assert_close(_losses("tpu", mode == "compiled"), _losses("cpu"), rtol=1e-3, atol=0)


def _index_out_of_range() -> object:
    return torch.ones(4).to("tpu")[torch.tensor([9]).to("tpu")].cpu()


def _too_large() -> object:
    """Twice the device's memory. It is still held at the wait, so it has to be made."""
    return torch.rand(2 * tpu.mem_get_info()[1] >> 18, 1 << 16, device="tpu")


def checks() -> Checks:
    modes = ("fused", "strict", "debug", "compiled")
    return {
        "device": _describe_the_device,
        **{f"training, {mode}": functools.partial(_trains, mode) for mode in modes},
        "transfers": _transfers_keep_the_order_of_elements,
        "uploads from pinned memory": _uploads_from_pinned_memory_arrive,
        "overlapping writes": _a_write_sees_none_of_its_own_results,
        "moving 16-bit data": _moving_keeps_bits,
        "one value for each tensor": _a_tensor_has_one_value,
        "donation": _donation_spares_copies,
        "padding": _padding_never_shows,
        "random numbers": _random_numbers_repeat,
        "a bad index": functools.partial(_require_raises, IndexError, _index_out_of_range),
        "out of memory": functools.partial(_require_raises, torch.OutOfMemoryError, _too_large),
    }


def _loads_its_programs() -> None:
    _trains("fused")
    counts = tpu.stats()
    _require(counts["disk_hits"] and not counts["compiles"], f"the counts are {counts}")


def checks_after_a_restart() -> Checks:
    return {"the disk cache": _loads_its_programs}
