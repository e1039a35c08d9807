"""Storages, views and transfers behave as the CPU's do."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close


def numbers(*shape, dtype=torch.float32):
    return torch.arange(torch.Size(shape).numel()).reshape(shape).to(dtype)


def waves(*shape):
    return torch.complex(numbers(*shape), 1 - numbers(*shape))


def assert_same_as_cpu(program):
    for actual, expected in zip(program("tpu"), program("cpu"), strict=True):
        assert_close(actual, expected, check_device=False, check_stride=True, rtol=0, atol=0)


@pytest.fixture
def launches():
    """Gives the number of launches since the test began."""
    torch.tpu.synchronize()
    start = torch.tpu.stats()["launches"]
    return lambda: torch.tpu.stats()["launches"] - start


LAYOUTS = {
    "contiguous": lambda x: x,
    "permuted": lambda x: x.permute(2, 0, 3, 1),
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "sliced": lambda x: x[1:, :, ::2],
    "expanded": lambda x: x[:1, 0].expand(3, 4, 5),
    "overlapping": lambda x: x.as_strided((4, 4), (1, 2), 3),
    "unfolded": lambda x: x.unfold(3, 2, 1),
    "scalar": lambda x: x[1, 2, 3, 4],
    "empty": lambda x: x[:0],
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_transfers_launch_nothing(layout, launches):
    host = layout(numbers(2, 3, 4, 5))
    assert_close(host.to("tpu").cpu(), host.clone(), check_stride=True)
    assert_close(host.to("tpu", torch.int16).to("cpu", torch.float64), host.double())
    assert launches() == 0


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_views_are_read_and_cloned(layout):
    def program(device):
        view = layout(numbers(2, 3, 4, 5).to(device))
        return view, view.clone(), view.contiguous(), view.to(torch.int32)

    assert_same_as_cpu(program)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize(
    "dtype",
    [
        torch.bool,
        torch.uint16,
        torch.bfloat16,
        torch.complex128,
        torch.float8_e4m3fn,
        torch.complex32,
        torch.bits16,
        torch.float4_e2m1fn_x2,
    ],
    ids=str,
)
def test_any_dtype_moves(dtype):
    raw = numbers(2, 16, dtype=torch.uint8) % 2
    moved = raw.view(dtype).to("tpu").clone()
    assert moved.dtype == dtype
    assert_close(moved.cpu().view(torch.uint8), raw)


def test_copies_into_views(mode):
    def program(device):
        base = numbers(4, 6).to(device)
        base[0].copy_(numbers(6, dtype=torch.int64) * 3)
        base[1:, :2].copy_(torch.tensor([-1.0, -2.0]))
        base[:, 5].copy_(torch.tensor(9))
        base.t()[3].copy_(base[:, 2].clone())
        whole = torch.empty(6, 4, device=device).t().copy_(numbers(6))
        host = torch.zeros(3, 4, 12)
        host[:, :, ::2].copy_(base)
        return base, whole, host

    assert_same_as_cpu(program)


@pytest.mark.parametrize(("target", "source"), [("tpu", "cpu"), ("cpu", "tpu"), ("tpu", "tpu")])
def test_bad_copies_raise(target, source):
    with pytest.raises(RuntimeError, match="size|shape"):
        torch.empty(3, device=target).copy_(torch.empty(4, device=source))
    with pytest.raises(RuntimeError, match="size|shape"):
        torch.empty(9, device=target)[:3].copy_(torch.empty(2, 3, device=source))
    with pytest.raises(RuntimeError, match="more than one element"):
        torch.empty(1, device=target).expand(3).copy_(torch.empty(3, device=source))


def test_a_small_part_of_a_large_storage_is_cut_out_on_the_device(launches):
    host = numbers(1024, 512)
    moved = host.to("tpu")
    assert_close(moved[:512].cpu(), host[:512])
    assert launches() == 0
    assert moved[700, 3].item() == host[700, 3].item()
    assert launches() == 1


@pytest.mark.parametrize("is_pinned", [False, True])
@pytest.mark.parametrize("non_blocking", [False, True])
def test_the_host_may_change_after_an_upload(is_pinned, non_blocking):
    host = numbers(64, 64).pin_memory() if is_pinned else numbers(64, 64)
    moved = host.to("tpu", non_blocking=non_blocking)
    if is_pinned and non_blocking:  # as on CUDA, a chip reads it until the next wait
        torch.tpu.synchronize()
    host.zero_()
    assert_close(moved.to("cpu", non_blocking=True), numbers(64, 64))


def test_pinned_memory():
    pinned = numbers(8).pin_memory()
    assert pinned.is_pinned() and pinned[3:].is_pinned()
    assert not pinned.clone().is_pinned()
    assert torch.empty(3, pin_memory=True).is_pinned()
    with pytest.raises(RuntimeError, match="Only dense CPU tensors can be pinned"):
        torch.zeros(3, device="tpu", pin_memory=True)


def test_clones_are_free_and_independent(launches):
    original = numbers(3, 4).t().to("tpu")
    clones = [original.clone(), copy.deepcopy(original), torch._lazy_clone(original)]
    for clone in clones:
        assert_close(clone.cpu(), numbers(3, 4).t(), check_stride=True)
    assert launches() == 0
    original.add_(1)
    clones[0].mul_(2)
    assert_close(original.cpu(), numbers(3, 4).t() + 1)
    assert_close(clones[0].cpu(), numbers(3, 4).t() * 2)
    assert_close(clones[1].cpu(), numbers(3, 4).t())


def test_conjugate_and_negative_bits():
    def program(device):
        base = waves(2, 3).to(device)
        target = torch.empty_like(base)
        target.conj().copy_(waves(2, 3))
        row = base.clone()
        row[0].conj().copy_(base[1])
        host = torch.empty_like(waves(2, 3))
        host.conj().copy_(base)
        views = base.conj(), base.conj().imag, torch.view_as_real(base)
        return *views, base.conj().clone(), waves(3).conj().to(device), target, row, host

    assert_same_as_cpu(program)
    assert waves(3).to("tpu").conj()[1:][1].item() == waves(3)[2].conj().item()


def test_dtype_views_share_bytes():
    def program(device):
        base = numbers(2, 4).to(device)
        before = base.view(torch.uint8).clone()
        base.view(torch.int32)[0].add_(1 << 23)
        return before, base, base.view(torch.int64), torch.view_as_complex(base.view(4, 2))

    assert_same_as_cpu(program)


def test_data_and_set(mode):
    def program(device):
        base = numbers(6).to(device)
        grid = torch.empty(0, device=device).set_(base.untyped_storage(), 1, (2, 2), (1, 2))
        twin = torch.empty(0, device=device).set_(grid)
        flat = torch.empty(0, device=device).set_(base.untyped_storage())
        assert twin.is_set_to(grid) and not twin.is_set_to(base)
        base.data.mul_(2)
        base.data = base.data + 1
        twin.neg_()
        return base, grid, flat, twin.set_()

    assert_same_as_cpu(program)
    with pytest.raises(RuntimeError, match="devices must match"):
        torch.empty(0, device="tpu").set_(numbers(3).untyped_storage())


def test_resize_keeps_the_leading_elements(mode):
    def program(device):
        base = numbers(2, 3).to(device) + 1
        view = base[0]
        base.resize_(4, 5)[2:].fill_(7)
        view.add_(10)
        image = torch.empty(0, device=device)
        image.resize_(1, 2, 3, 4, memory_format=torch.channels_last).zero_()
        return base.view(-1)[:6], base[2:], base.clone().resize_(2), image

    assert_same_as_cpu(program)


def test_a_storage_is_freed_and_refilled(mode, no_garbage):
    weight = numbers(4, 4).to("tpu")
    row, pending = weight[1], weight * 2
    held = torch.accelerator.memory_allocated()
    weight.untyped_storage().resize_(0)
    assert torch.accelerator.memory_allocated() == held - 64
    for use in (row.cpu, row.neg, weight.clone, lambda: weight.copy_(numbers(4, 4))):
        with pytest.raises(RuntimeError, match="storage"):
            use()
    weight.untyped_storage().resize_(64)
    weight.copy_(numbers(4, 4) + 1)
    assert_close(row.cpu(), numbers(4, 4)[1] + 1)
    assert_close(pending.cpu(), numbers(4, 4) * 2)


def test_out_tensors_are_resized():
    x = numbers(2, 3).t().to("tpu")
    out = torch.empty(0, device="tpu")
    assert torch.neg(x, out=out) is out
    assert_close(out.cpu(), -numbers(2, 3).t(), check_stride=True)
    with pytest.warns(UserWarning, match="was resized"):
        torch.neg(x[0], out=out)
    assert_close(out.cpu(), -numbers(2, 3).t()[0])


def test_addresses_tell_storages_apart():
    tensors = [torch.empty(size, device="tpu") for size in (0, 0, 5, 5)]
    assert len({tensor.untyped_storage().data_ptr() for tensor in tensors} - {0}) == 4
    assert tensors[2][3:].data_ptr() == tensors[2].data_ptr() + 12


def test_moving_a_module_keeps_its_parameters():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
    weight = model[1].weight = model[0].weight
    weight.grad = numbers(5, 3)
    for device in ("tpu", "cpu"):
        model.to(device)
        assert model[0].weight is weight and model[1].weight is weight
        assert weight.device.type == weight.grad.device.type == device
    assert not torch._has_compatible_shallow_copy_type(weight.to("tpu"), weight.to("meta"))


def saved_and_loaded(value, **options):
    stream = io.BytesIO()
    torch.save(value, stream)
    stream.seek(0)
    return torch.load(stream, **options)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_duplicates_keep_their_aliases(duplicate):
    base = numbers(3, 4).to("tpu") + 1
    column, whole = duplicate([base[:, 1], base])
    assert whole.device == base.device
    column.zero_()
    expected = numbers(3, 4) + 1
    assert_close(base.cpu(), expected)
    expected[:, 1] = 0
    assert_close(whole.cpu(), expected)


def test_pickle():
    restored = pickle.loads(pickle.dumps(numbers(3, 4).to("tpu").t() * 2))
    assert restored.device.type == "tpu"
    assert_close(restored.cpu(), numbers(3, 4).t() * 2, check_stride=True)


def test_a_loaded_tensor_runs_the_same_programs():
    host = [
        numbers(3, 7),
        numbers(7, 3, dtype=torch.bfloat16).t(),
        numbers(3, 7, dtype=torch.uint8),
    ]
    moved = [tensor.to("tpu") for tensor in host]
    torch.tpu.synchronize()
    expected = (moved[0] * moved[1] + moved[2]).cpu()
    compiles = torch.tpu.stats()["compiles"]
    for loaded in (saved_and_loaded(moved), saved_and_loaded(host, map_location="tpu")):
        with torch.tpu.capture() as programs:
            assert_close((loaded[0] * loaded[1] + loaded[2]).cpu(), expected)
        assert "bitcast" not in programs[0].stablehlo()
    assert torch.tpu.stats()["compiles"] == compiles


def test_the_legacy_file_format():
    stream = io.BytesIO()
    torch.save(
        [numbers(2, 3).to("tpu"), torch.empty(0, device="tpu")],
        stream,
        _use_new_zipfile_serialization=False,
    )
    stream.seek(0)
    full, empty = torch.load(stream, weights_only=False)  # 2.16 reads this format no other way
    assert_close((full + 1).cpu(), numbers(2, 3) + 1)
    assert empty.device == full.device and empty.numel() == 0


def test_memory_statistics(no_garbage):
    held = torch.accelerator.memory_allocated()
    torch.accelerator.reset_peak_memory_stats()
    tensor = torch.empty(1000, device="tpu")
    assert (
        torch.accelerator.memory_reserved() >= torch.accelerator.memory_allocated() == held + 4000
    )
    del tensor
    assert torch.accelerator.memory_allocated() == held
    assert torch.accelerator.max_memory_allocated() == held + 4000
    free, total = torch.accelerator.get_memory_info()
    assert 0 < free <= total


def test_there_is_one_device():
    for make in (torch.empty, torch.ones):
        with pytest.raises((RuntimeError, ValueError), match="tpu:1|one"):
            make(3, device="tpu:1")


def test_results_go_to_the_device_that_is_asked_for():
    moved = numbers(3).to("tpu")
    assert torch.ones_like(moved, device="cpu").is_cpu and moved.new_zeros(2, device="cpu").is_cpu
    assert torch.ones_like(numbers(3), device="tpu").device == moved.device
    assert moved.to("meta").is_meta


@pytest.mark.not_posed  # the CPU's compiler needs a rewrite for this that a TPU's text lacks
def test_bfloat16_keeps_its_bits_when_it_is_moved():
    bits = torch.tensor([3, 0x7FC1, -5, 0x0040], dtype=torch.int16)

    def move(x):
        moved = torch.nn.functional.pad(torch.cat([x, x]), (1, 1))
        moved[:8:2] = x
        moved[5:9] = x
        moved[torch.tensor([0, 9])] = x[:2]
        return moved.view(torch.int16).cpu()

    assert torch.equal(move(bits.view(torch.bfloat16).to("tpu")), move(bits.view(torch.bfloat16)))
