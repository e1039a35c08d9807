"""Where each mode cuts, what it compiles, and when it reports an error."""

import inspect
import threading

import pytest
import torch
from torch.nn import functional


class Counting:
    """What the statistics gained inside the block."""

    def __enter__(self):
        torch.tpu.synchronize()
        torch.tpu.reset_stats()
        return self

    def __exit__(self, *error):
        vars(self).update(torch.tpu.stats())


def on_device(*shape):
    return torch.randn(shape).to("tpu")


def next_line():
    return f"test_modes.py:{inspect.currentframe().f_back.f_lineno + 1}"


def test_only_fused_joins_ops(mode):
    x = on_device(5)
    with Counting() as counted:
        result = ((x + 1) * x).relu().cpu()
    torch.testing.assert_close(result, ((x.cpu() + 1) * x.cpu()).relu())
    assert (counted.ops, counted.launches) == (3, 1 if mode == "fused" else 3)
    assert counted.cuts == ({"read": 1} if mode == "fused" else {"op": 3})


def test_the_modes_share_one_cache():
    x = on_device(3, 7, 2)
    with Counting() as counted:
        for mode in ("debug", "strict", "fused"):
            with torch.tpu.set_eager_mode(mode):
                x.tanh().cpu()
    assert counted.launches == 3
    assert counted.memory_hits >= 2


def test_views_uploads_and_reads_launch_nothing(mode):
    host = torch.randn(4, 6)
    with Counting() as counted:
        view = host.to("tpu").t()[1:, ::2].unsqueeze(0)
        assert torch.equal(view.cpu(), host.t()[1:, ::2].unsqueeze(0))
    assert counted.launches == 0


def test_work_that_nothing_holds_is_dropped():
    x = on_device(4)
    with Counting() as counted:
        x.exp().sin()
        torch.tpu.synchronize()
    assert (counted.ops, counted.launches) == (2, 0)


def test_new_scalars_compile_nothing(mode):
    x = on_device(6)

    def compute(x, number):
        return torch.add(x * number, x, alpha=number).masked_fill(x > 0, number).cpu()

    compute(x, 0.5)
    with Counting() as counted:
        results = [compute(x, number) for number in (2.0, -3.5, 0.0, 1e-3)]
    assert counted.compiles == 0
    expected = [compute(x.cpu(), number) for number in (2.0, -3.5, 0.0, 1e-3)]
    torch.testing.assert_close(results, expected)


def test_a_new_exponent_is_not_mistaken_for_the_last(mode):
    x = on_device(6).abs()
    for exponent in (2, 3, 0.5, 2, -0.0, 1.5):
        torch.testing.assert_close(x.pow(exponent).cpu(), x.cpu().pow(exponent))


@pytest.mark.parametrize(
    "view",
    [
        lambda x, i: x[i],
        lambda x, i: x[:, i : i + 5 : 2],
        lambda x, i: x.view(-1)[7 * i : 7 * i + 12].view(3, 4).t(),
        lambda x, i: x.diagonal()[i : i + 3],
    ],
    ids=["row", "strided columns", "window", "diagonal"],
)
def test_a_moving_view_stops_compiling(mode, view):
    host = torch.randn(24, 30)
    x = host.to("tpu")

    def move(positions):
        for position in positions:
            view(x, position).mul_(2)
            view(host, position).mul_(2)
            torch.testing.assert_close(view(x, position).neg().cpu(), view(host, position).neg())

    move(range(10))
    with Counting() as counted:
        move(range(10, 20))
    assert counted.compiles == 0
    assert torch.equal(x.cpu(), host)


@pytest.mark.needs("donation")
def test_an_update_in_place_takes_over_its_buffer():
    x = on_device(256, 256)
    with torch.tpu.capture() as programs:
        x.mul_(2).add_(1)
    assert "tf.aliasing_output" in programs[0].stablehlo()


def test_a_value_that_something_else_holds_is_not_donated(mode):
    host = torch.randn(256, 256)
    x = host.to("tpu")
    for _ in range(2):
        x.neg_()
        torch.tpu.synchronize()
    copy = x.clone()
    x.neg_()
    assert torch.equal(x.cpu(), -host)
    assert torch.equal(copy.cpu(), host)


def test_dropping_a_stray_tensor_compiles_nothing():
    x = on_device(9, 2)
    stray = x.cos()
    torch.testing.assert_close((stray + x).cpu(), x.cpu().cos() + x.cpu())
    with Counting() as counted:
        torch.testing.assert_close((x.cos() + x).cpu(), x.cpu().cos() + x.cpu())
    assert counted.compiles == 0


@pytest.mark.needs("loop_cuts")
def test_a_loop_with_no_read_and_no_backward_settles():
    def iterate(state, matrix):
        history = []
        for _ in range(2500):
            state = (state @ matrix).tanh() + 0.25
            history.append(torch.tpu.stats())
        return state.cpu(), history

    first, matrix = torch.randn(2, 8), 0.1 * torch.randn(8, 8)
    last, history = iterate(first.to("tpu"), matrix.to("tpu"))
    assert history[-1]["compiles"] == history[300]["compiles"]
    assert history[-1]["cuts"]["loop"] - history[300]["cuts"]["loop"] > 40
    torch.testing.assert_close(last, iterate(first, matrix)[0])


def test_layers_with_their_own_weights_are_not_taken_for_a_loop():
    weights = [on_device(2) for _ in range(300)]
    state = on_device(2).neg()
    with Counting() as counted:
        for weight in weights:
            state = state + weight
        state.cpu()
    assert counted.cuts == {"read": 1}


def test_threads_record_and_read_at_once(mode):
    shared, results = on_device(8).abs(), {}

    def work(number):
        total = torch.zeros(8).to("tpu")
        for _ in range(30):
            total.add_(shared, alpha=number)
            total.cpu()
        results[number] = total.cpu()

    threads = [threading.Thread(target=work, args=(number,)) for number in (2, 3, 4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch.testing.assert_close(results, {n: 30 * n * shared.cpu() for n in (2, 3, 4)})


@pytest.mark.parametrize(
    "bad",
    [
        lambda new: new(2, 3) + new(4),
        lambda new: new(2, 3) @ new(2, 3),
        lambda new: new(3).add_(new(2, 3)),
        lambda new: new(3).long().add_(new(3)),
        lambda new: new(2, 3).sum(2),
        lambda new: torch.cat([new(2, 3), new(2, 4)]),
        lambda new: new(1).expand(3).add_(1),
        lambda new: (x := new(4))[1:].add_(x[:-1]),
        lambda new: new(3).char().fill_(300),
    ],
)
def test_bad_arguments_raise_at_the_call_as_on_the_cpu(mode, bad):
    with pytest.raises((RuntimeError, IndexError)) as expected:
        bad(torch.randn)
    pending = on_device(3).fill_(2)
    with pytest.raises(expected.type):
        bad(on_device)
    assert pending.tolist() == [2, 2, 2]


def test_mixed_devices_raise_at_the_call(mode):
    with pytest.raises(RuntimeError, match="same device"):
        on_device(3) + torch.ones(3)
    assert (on_device(3).zero_() + torch.tensor(2.0)).tolist() == [2, 2, 2]


def test_debug_reports_a_bad_index_at_its_line():
    table, ids = on_device(6, 2), torch.tensor([1, 6]).to("tpu")
    with torch.tpu.set_eager_mode("debug"), pytest.raises(IndexError, match="embedding") as raised:
        line = next_line()
        functional.embedding(ids, table)
    assert line in str(raised.value)


@pytest.mark.parametrize("mode", ["strict", "fused"])
def test_a_bad_index_raises_once_at_the_next_read_even_if_its_result_is_dropped(mode):
    table, ids = on_device(6, 2), torch.tensor([1, 6]).to("tpu")
    with torch.tpu.set_eager_mode(mode):
        functional.embedding(ids, table)
        doubled = table * 2
        with pytest.raises(IndexError, match="embedding"):
            doubled.cpu()
        assert torch.equal(doubled.cpu(), table.cpu() * 2)


def test_a_nan_in_forward_is_reported_with_its_op_and_line(mode):
    x = torch.tensor([1.0, -1.0]).to("tpu")
    with torch.tpu.check_nans(), pytest.raises(RuntimeError, match="log.*NaN") as raised:
        x.masked_fill(x < 0, -torch.inf).softmax(0)
        line = next_line()
        x.log()
    assert line in str(raised.value)
    assert x.log().isnan().tolist() == [False, True]


def test_a_nan_in_backward_is_reported_with_its_forward_line(mode):
    x = torch.zeros(2).to("tpu").requires_grad_()
    with torch.tpu.check_nans():
        line = next_line()
        root = x.sqrt()
        with (
            pytest.warns(UserWarning, match="SqrtBackward"),
            pytest.raises(RuntimeError, match="div.*NaN") as raised,
        ):
            (root * 0).sum().backward()
    assert line in str(raised.value)
    assert "SqrtBackward" in str(raised.value)


def test_debug_reports_out_of_memory_at_its_line():
    column = on_device(1 << 22, 1)
    with torch.tpu.set_eager_mode("debug"):
        with pytest.raises(torch.OutOfMemoryError) as raised:
            line = next_line()
            column + column.t()
        assert line in str(raised.value)
        assert torch.equal((column + 1).cpu(), column.cpu() + 1)


def test_out_of_memory_spares_the_rest_of_a_fused_program():
    column, counter = on_device(1 << 22, 1), torch.zeros(2).to("tpu")
    counter.add_(1)
    huge = column + column.t()
    counter.add_(2)
    with pytest.raises(torch.OutOfMemoryError):
        counter.cpu()
    assert counter.tolist() == [3, 3]
    with pytest.raises(torch.OutOfMemoryError, match="lost"):
        huge[0, 0].item()


@pytest.mark.parametrize(("has_gradients", "cuts"), [(False, {"ahead": 1}), (True, {})])
@pytest.mark.needs("ahead_cuts")
def test_long_inference_gives_the_device_a_head_start(has_gradients, cuts):
    offsets = [torch.full((4,), float(layer)).to("tpu") for layer in range(700)]
    x = torch.zeros(4).to("tpu")
    x.neg().cpu()  # or an earlier test's training ops may still be pending
    for _ in range(2):
        with Counting() as counted, torch.set_grad_enabled(has_gradients):
            assert sum(offsets, x).tolist() == [sum(range(700))] * 4
        assert counted.cuts == {"read": 1} | cuts
    assert counted.compiles == 0
