"""cond, while_loop, scan and map under torch.compile, against the CPU."""

import pytest
import torch
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan, while_loop
from torch.utils._pytree import tree_map

from torch_tpu import _C
from torch_tpu._compile import control_flow


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


def on(device, values):
    return tree_map(lambda x: x.to(device) if isinstance(x, torch.Tensor) else x, values)


def compiled(function):
    return torch.compile(function, backend="tpu", fullgraph=True)


def one_program(function, *arguments):
    arguments = on("tpu", arguments)
    with torch.tpu.capture() as programs:
        results = function(*arguments)
    (program,) = programs
    return on("cpu", results), program


def count_to(limit, body, *carried):
    def step(i, *values):
        return i + 1, *body(i, *values)

    return while_loop(lambda i, *_: i < limit, step, (torch.zeros_like(limit), *carried))[1:]


def test_cond_is_one_program_for_both_branches():
    def function(x, w):
        return torch.cond(x.sum() > 0, lambda: (x @ w).t(), lambda: (x.exp() @ w).t()) + 1

    run, positive, w, texts = compiled(function), torch.rand(2, 3), torch.randn(3, 4), set()
    for x, expected in ((positive, positive @ w), (-positive, (-positive).exp() @ w)):
        result, program = one_program(run, x, w)
        torch.testing.assert_close(result, expected.t() + 1)
        assert result.stride() == expected.t().stride()
        texts.add(program.stablehlo())
    (text,) = texts
    assert "stablehlo.case" in text


def collatz(n, x):
    def step(n, x):
        n = torch.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1)
        return n, scan(lambda total, row: (total + row, total + row), x[0] * 0, x)[1] % 7

    return while_loop(lambda n, _: n != 1, step, (n, x))


@pytest.mark.parametrize(("start", "passes"), [(1, 0), (6, 8)])
def test_nested_loops_need_no_read(start, passes):
    expected = x = torch.arange(6).view(3, 2)
    for _ in range(passes):
        expected = expected.cumsum(0) % 7
    (n, result), program = one_program(compiled(collatz), torch.tensor(start), x)
    assert n == 1
    assert torch.equal(result, expected)
    assert program.stablehlo().count("stablehlo.while") == 2


@pytest.mark.not_strict
@pytest.mark.libtpu
def test_control_flow_compiles_for_a_tpu():
    _, program = one_program(compiled(collatz), torch.tensor(6), torch.arange(6).view(3, 2))
    assert program.compile_for("v6e-1").peak_bytes > 0


def recurrent(w, xs):
    def cell(h, x):
        h = torch.tanh(h @ w + x)
        return h, h * 2

    h, ys = scan(cell, torch.zeros_like(xs[0]), xs, reverse=True)
    return h.sum() + ys.square().sum()


def branching(w, xs):
    return torch.cond(xs.sum() > -100, lambda: (xs @ w).sin(), lambda: xs.cos()).sum()


def mapped(w, xs):
    return map_rows(lambda x, w: (x @ w).sin(), xs, w).square().sum()


def looping(w, xs):
    limit = torch.full((), 3, device=w.device)
    return count_to(limit, lambda _, x: ((x @ w).tanh(),), xs)[0].sum()


def with_gradients(function):
    def run(*arguments):
        leaves = [x.detach().requires_grad_() for x in arguments]
        loss = function(*leaves)
        return loss.detach(), torch.autograd.grad(loss, leaves)

    return run


@pytest.mark.parametrize(
    ("function", "op"), [(recurrent, "while"), (branching, "case"), (mapped, "while")]
)
def test_forward_and_backward_are_one_program(function, op):
    arguments = torch.randn(3, 3), torch.randn(5, 2, 3)
    results, program = one_program(with_gradients(compiled(function)), *arguments)
    torch.testing.assert_close(results, with_gradients(function)(*arguments))
    assert program.stablehlo("v6e-1").count(f"stablehlo.{op}") == 2


def test_the_backward_of_a_while_loop_reads_its_length():
    arguments = torch.randn(3, 3), torch.randn(2, 3)
    results = with_gradients(compiled(looping))(*on("tpu", arguments))
    unrolled = with_gradients(lambda w, x: (((x @ w).tanh() @ w).tanh() @ w).tanh().sum())
    torch.testing.assert_close(on("cpu", results), unrolled(*arguments))


def test_changing_sizes_give_right_answers():
    def function(x):
        x = torch.cond(x.mean() > 1, lambda: x - x.mean(), lambda: x + 1)
        return scan(lambda total, row: (total + row, total + row), x.new_zeros(2), x)[1]

    run = torch.compile(function, backend="tpu", fullgraph=True, dynamic=True)
    for length in (3, 5, 6, 7, 9):
        x = torch.rand(length, 2) * (length - 2)
        expected = (x - x.mean() if x.mean() > 1 else x + 1).cumsum(0)
        torch.testing.assert_close(run(x.to("tpu")).cpu(), expected)


def test_only_the_branch_taken_reports_its_checks():
    @compiled
    def function(p, x, i, j):
        return torch.cond(p, lambda: x.index_select(0, i), lambda: x.gather(0, j))

    def run(*values):
        arguments = [torch.tensor(value) for value in values]
        return function(*on("tpu", [arguments[0], torch.arange(3.0), *arguments[1:]])).item()

    assert run(True, [1], [9]) == 1
    assert run(False, [9], [2]) == 2
    with pytest.raises((IndexError, RuntimeError), match="index_select"):
        run(True, [9], [9])
    with pytest.raises((IndexError, RuntimeError), match="gather"):
        run(False, [9], [9])


def test_a_check_that_fails_in_any_pass_is_reported():
    @compiled
    def function(table, rows):
        def step(total, row):
            return total + table.index_select(0, row), total.clone()

        return scan(step, table.new_zeros(1), rows)[0]

    table = torch.arange(4.0).to("tpu")
    assert function(table, torch.tensor([[1], [3], [2]]).to("tpu")).item() == 6
    with pytest.raises((IndexError, RuntimeError), match="index_select"):
        function(table, torch.tensor([[1], [4], [2]]).to("tpu")).item()


def test_a_failed_check_ends_a_while_loop():
    @compiled
    def search(table, i):
        return while_loop(lambda i: table.index_select(0, i).sum() == 0, lambda i: (i + 1,), (i,))

    start = torch.tensor([0]).to("tpu")
    assert search(torch.tensor([0, 0, 1]).to("tpu"), start)[0].item() == 2
    with pytest.raises((IndexError, RuntimeError), match="index_select"):
        search(torch.tensor([0, 0, 0]).to("tpu"), start)[0].item()


def test_random_numbers_differ_from_pass_to_pass():
    def noise(x):
        return scan(lambda c, row: (c + 1, torch.rand_like(row)), x[0].clone(), x)[1]

    x = torch.zeros(4, 8, device="tpu")
    assert compiled(noise)(x).cpu().unique().numel() == 32

    def unlowered(x):
        return control_flow.scan(lambda row: [torch.rand_like(row)], (), [x], ())

    assert _C.Traced("noise", unlowered)([x])[0].cpu().unique().numel() == 32


def test_what_the_device_cannot_carry_is_read():
    def counted_on_host(x):
        return while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, x * 2), (torch.tensor(0), x))

    count, x = compiled(counted_on_host)(torch.ones(2, device="tpu"))
    assert (count.device.type, count.item(), x.tolist()) == ("cpu", 3, [8, 8])

    def two_shapes(x):
        return torch.cond(x.sum() > 0, lambda: x[:1].clone(), lambda: x.clone())

    assert compiled(two_shapes)(torch.ones(3, device="tpu")).tolist() == [1]
    assert compiled(two_shapes)(-torch.ones(3, device="tpu")).tolist() == [-1] * 3


def test_the_functions_work_outside_a_trace(mode):
    x = torch.arange(3.0).to("tpu")
    (chosen,) = control_flow.cond(x[0] > 0, lambda x: (x + 1,), lambda x: (x - 1,), (x,))
    (grown,) = control_flow.while_loop(lambda x: x.sum() < 10, lambda x: (x * 2,), (x,), ())
    total, sums = control_flow.scan(lambda c, row: [c + row, c + row], [x[0].clone()], [x], ())
    assert (chosen.tolist(), grown.tolist()) == ([-1, 0, 1], [0, 4, 8])
    assert (total.item(), sums.tolist()) == (3, [0, 1, 3])
