"""torch.compile gives eager's answers, as few recorded ops, and settles on fixed programs."""

import copy
import functools
import inspect
import weakref

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.nn import functional
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

from torch_tpu._internal.compile import TpuBackend
from torch_tpu._startup import _versions

compiled = functools.partial(torch.compile, backend="tpu", fullgraph=True)
pytestmark = pytest.mark.usefixtures("fresh_dynamo")


def moved(tree, device):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().to(device, copy=True), tree)


def assert_same(actual, expected, **tolerances):
    assert_close(moved(actual, "cpu"), moved(expected, "cpu"), **tolerances)


def check(function, *arguments, **options):
    """Compares the results, and the arguments afterwards, with the CPU's."""
    ours, theirs = moved(arguments, "tpu"), moved(arguments, "cpu")
    assert_same((compiled(function, **options)(*ours), ours), (function(*theirs), theirs))


def count(name, function, *arguments):
    """How much a counter grows when the function's work is done."""
    torch.tpu.synchronize()
    before = torch.tpu.stats()[name]
    _results = function(*arguments)
    torch.tpu.synchronize()
    return torch.tpu.stats()[name] - before


def gradients(function, *arguments):
    leaves = [argument.detach().requires_grad_() for argument in arguments]
    result = function(*leaves)
    return result, torch.autograd.grad(result.sum(), leaves)


def layer(x, weight):
    return torch.tanh(x @ weight.t()).sin() * 2


def test_a_graph_is_one_op_with_eager_answers(mode):
    x, weight = torch.randn(4, 8), torch.randn(3, 8)
    function, ours = compiled(layer), moved((x, weight), "tpu")
    assert_same(gradients(function, *ours), gradients(layer, x, weight))
    assert_same(function(*ours), layer(x, weight))
    assert count("ops", function, *ours) == 1
    assert count("compiles", function, *ours) == 0


def test_a_compiled_call_joins_the_eager_work_around_it():
    function, x = compiled(layer), torch.randn(4, 4, device="tpu")
    assert count("launches", lambda: function(function(x + 1, x).exp(), x) - 1) == 1


@pytest.mark.needs("loop_cuts")
def test_a_loop_that_reads_nothing_is_cut_by_the_ops_inside_its_calls():
    @compiled
    def deep(x):
        for _ in range(70):
            x = x.sin() + 0.5
        return x

    def loop(passes):
        x = torch.zeros(3, device="tpu")
        for _ in range(passes):
            x = deep(x)
        return x

    assert count("launches", loop, 32) > 24


def test_plain_compile_is_ours_on_the_device():
    function, x = torch.compile(layer, mode="reduce-overhead"), torch.randn(4, 4)
    assert_same(function(x.tpu(), x.tpu()), layer(x, x))
    assert count("ops", function, x.tpu(), x.tpu()) == 1


def test_plain_compile_of_a_factory_is_ours():
    function = torch.compile(lambda: torch.arange(4, device="tpu") * 2 + 1)
    assert function().tolist() == [1, 3, 5, 7]


def test_plain_compile_is_inductors_on_the_cpu(monkeypatch):
    from torch._inductor import compile_fx

    seen = []

    def inductor(module, _inputs, config_patches, **_):
        seen.append(config_patches)
        return module.forward

    monkeypatch.setattr(compile_fx, "compile_fx", inductor)
    torch.compile(layer, options={"epilogue_fusion": False})(torch.eye(2), torch.eye(2))
    assert seen == [{"epilogue_fusion": False}]


def test_modes_and_googles_options():
    x, records = torch.randn(2, 2, device="tpu"), []
    options = {"serializable": False, "bucket_size": 64, "debug_callback": records.append}
    assert_same(gradients(compiled(layer, options=options), x, x), gradients(layer, x, x))
    (record,) = records
    assert "torch.tanh" in record.pre_autograd_fx_code[0]
    assert "aten.tanh" in record.post_autograd_fx_forward_code[0]
    assert "aten.tanh_backward" in record.post_autograd_fx_backward_code[0]
    check(layer, x, x, mode="max-autotune")
    backend = TpuBackend(debug=True)
    check(layer, x, x, backend=backend)
    assert len(backend.debug_records) == 1


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"options": {"buckets": 2}}, "Unknown option 'buckets'.*bucket_size"),
        ({"options": {"debug_callback": 2}}, "'debug_callback' must be callable"),
        ({"mode": "fast"}, "Unknown mode 'fast'"),
    ],
)
def test_bad_options(keywords, message):
    with pytest.raises(RuntimeError, match=message):
        check(layer, torch.eye(2), torch.eye(2), **keywords)


def test_input_mutation(mode):
    def update(cache, row, positions):
        cache.index_copy_(0, positions, row)
        cache[:, 1].mul_(2)
        row.add_(1)
        return cache.sum(0)

    check(update, torch.randn(4, 3), torch.randn(1, 3), torch.tensor([2]))


def test_mutation_of_inputs_that_share_memory():
    def run(function, device):
        base = torch.arange(8.0, device=device)
        return function(base[:6], base[2:]), base

    def update(left, right):
        left.mul_(2)
        return right + 1

    assert_same(run(compiled(update), "tpu"), run(update, "cpu"))


def test_outputs_that_are_views_stay_views():
    def views(x):
        y = x * 2
        return x[1], x, y.t(), y[0]

    x = torch.ones(2, 3, device="tpu")
    row, same, transposed, first = compiled(views)(x)
    row.zero_()
    first.fill_(7)
    assert same is x
    assert x.tolist() == [[1, 1, 1], [0, 0, 0]]
    assert transposed.tolist() == [[7, 2]] * 3


def test_gradients_do_not_share_memory():
    a, b = (torch.ones(shape, device="tpu", requires_grad=True) for shape in (4, (2, 2)))
    compiled(lambda a, b: (a + b.view(4)).exp().sum())(a, b).backward()
    a.grad.zero_()
    assert_same(b.grad, torch.full((2, 2), 2.0).exp())


def test_a_write_to_a_saved_input_is_noticed():
    x, weight = (torch.ones(2, 2, device="tpu", requires_grad=True) for _ in range(2))
    result = compiled(layer)(x, weight)
    with torch.no_grad():
        weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


@pytest.mark.parametrize("dynamic", [False, True], ids=["shortcut", "wrapped"])
def test_the_rules_of_autograd_hold(dynamic):
    x = torch.randn(3, 2, device="tpu", requires_grad=True)
    result = compiled(lambda x: x.sin() * x, dynamic=dynamic)(x)
    assert hasattr(result.grad_fn._forward_cls, "compiled_fw") == dynamic
    cotangent = torch.randn(2, 3, device="tpu").t()
    for options in ({"retain_graph": True}, {"create_graph": True}, {}):
        (gradient,) = torch.autograd.grad(result, x, cotangent, **options)
        assert_same(gradient, cotangent * (x.cos() * x + x.sin()))
        if "create_graph" in options:
            with pytest.raises(RuntimeError, match="double backward"):
                gradient.sum().backward()
    with pytest.raises(RuntimeError, match="a second time"):
        result.sum().backward()


def test_saved_tensors_are_freed_by_the_backward_pass():
    saved = []

    def pack(tensor):
        saved.append(weakref.ref(tensor.untyped_storage()))
        return tensor.detach()

    weight = torch.ones(2, 2, device="tpu", requires_grad=True)
    function = compiled(lambda weight: weight.exp().sin().sum())
    function(weight)
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        loss = function(weight)
    assert saved and all(reference() is not None for reference in saved)
    loss.backward()
    assert all(reference() is None for reference in saved)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_moving_slice_settles(axis):
    data, weight = torch.randn(12, 12), torch.randn(3, 2 if axis else 12)
    on_device, our_weight, function = data.tpu(), weight.tpu(), compiled(layer)

    def step(start):
        ours = gradients(function, on_device.narrow(axis, start, 2), our_weight)
        assert_same(ours, gradients(layer, data.narrow(axis, start, 2), weight))

    assert [count("compiles", step, start) for start in range(8)][4:] == [0] * 4


def test_a_moving_slice_that_is_written_and_returned_settles():
    @compiled
    def bump(row):
        return row.add_(1)[1:]

    table = torch.zeros(10, 3, device="tpu")
    compiles = [count("compiles", lambda i=i: bump(table[i]).mul_(3)) for i in range(10)]
    assert table.tolist() == [[1, 3, 3]] * 10
    assert compiles[6:] == [0] * 4


def test_a_counter_settles():
    function, x = compiled(lambda x, step: x.sin() + step), torch.zeros(2, device="tpu")

    def call(step):
        assert function(x, step).tolist() == [step, step]

    assert [count("compiles", call, step) for step in range(2, 12)][6:] == [0] * 4


def test_constants_and_sizes_made_on_the_host_are_part_of_the_one_op():
    def function(x):
        table = torch.tensor([1.0, 2.0, 3.0], device=x.device)
        return x * table + torch.arange(3).to(x.device) + torch.tensor(2.0).sqrt()

    check(function, torch.randn(2, 3))
    assert count("ops", compiled(function), torch.randn(2, 3).tpu()) == 1


def test_host_tensors_in_and_out():
    def function(x, offsets, counter):
        counter.add_(1)
        y = x * counter + offsets.to(x.device)
        return y.cpu() * 2, y.sin(), offsets + 1

    x, offsets = torch.randn(3), torch.randn(3)
    ours, theirs, run = torch.tensor(0.0), torch.tensor(0.0), compiled(function)
    for _ in range(3):
        results = run(x.tpu(), offsets, ours)
        assert [result.device.type for result in results] == ["cpu", "tpu", "cpu"]
        assert_same(results, function(x, offsets, theirs))
    assert ours == 3
    assert count("compiles", run, x.tpu(), offsets, ours) == 0


@pytest.mark.parametrize("marked", [False, True])
def test_dynamic_shapes(marked):
    def function(x, weight):
        rows = x.shape[0]
        return layer(x, weight).view(rows * 3)[1:] / rows + torch.arange(3 * rows - 1).to(x.device)

    run, weight = compiled(function, dynamic=None if marked else True), torch.randn(3, 4)
    for rows in (5, 6, 7, 9, 10):
        x = torch.randn(rows, 4)
        ours = x.tpu().requires_grad_(), weight.tpu().requires_grad_()
        if marked:
            torch._dynamo.mark_dynamic(ours[0], 0)
        result = run(*ours)
        actual = result, torch.autograd.grad(result.sum(), ours)
        assert_same(actual, gradients(function, x, weight))
    assert counters["stats"]["unique_graphs"] == 1


def test_random_numbers_are_eagers():
    def noisy(x):
        return functional.dropout(x, 0.5) + torch.rand_like(x) * torch.randn(8, device=x.device)

    def draw(function):
        torch.manual_seed(3)
        x = torch.ones(8, device="tpu")
        return [gradients(function, x) for _ in range(2)], torch.rand(2, device="tpu")

    drawn = draw(compiled(noisy))
    assert_same(drawn, draw(noisy))
    assert not torch.equal(drawn[0][0][0], drawn[0][1][0])


def test_autocast():
    def function(x, weight):
        with torch.autocast("tpu", torch.bfloat16, cache_enabled=False):
            return functional.linear(x, weight).softmax(-1) @ weight

    arguments = moved((torch.randn(4, 8), torch.randn(8, 8)), "tpu")
    assert_same(gradients(compiled(function), *arguments), gradients(function, *arguments))
    with torch.autocast("tpu", torch.bfloat16):
        assert compiled(layer)(*arguments).dtype == torch.bfloat16


def test_inference_mode():
    with torch.inference_mode():
        check(lambda x: (x.add_(1).t(), x * 2), torch.randn(2, 3))


def test_graph_breaks():
    def function(x):
        y = x.sin()
        return y * 2 if y.sum() > 0 else y.cos()

    for x in (torch.ones(3), -torch.ones(3)):
        actual = gradients(compiled(function, fullgraph=False), x.tpu())
        assert_same(actual, gradients(function, x))


def test_streams_and_events_inside_a_compiled_function():
    def function(x):
        side = torch.tpu.Stream()
        side.wait_stream(torch.tpu.current_stream())
        with torch.tpu.stream(side):
            y = x + 1
        event = torch.tpu.Event()
        event.record(side)
        event.wait()
        torch.tpu.synchronize()
        return y * 2

    assert torch.compile(function)(torch.ones(2, device="tpu")).tolist() == [4, 4]
    assert torch.tpu.current_stream() == torch.tpu.default_stream()


def test_shapes_and_numbers_that_depend_on_data():
    def function(x):
        kept = x[x > 0]
        return kept * 2 + kept.shape[0], x * x.argmax().item(), x.nonzero()

    for x in ([1.0, -2, 3], [-1.0, 2, 0], [0.0, 0, 0]):
        check(function, torch.tensor(x))


calls = []


@torch.library.custom_op("test_compile::count_calls", mutates_args=())
def count_calls(x: torch.Tensor) -> torch.Tensor:
    calls.append(x.device.type)
    return x * len(calls)


@torch.library.custom_op("test_compile::double_on_cpu", mutates_args=["x"], device_types="cpu")
def double_on_cpu(x: torch.Tensor) -> None:
    calls.append(x.device.type)
    x.mul_(2)


count_calls.register_fake(torch.empty_like)
count_calls.register_autograd(lambda _context, gradient: gradient * 10)


def test_a_custom_op_runs_once_in_every_call():
    calls.clear()
    function, x = compiled(lambda x: count_calls(x + 1) * 2), torch.ones(1, device="tpu")
    for number in (1, 2, 3):
        result, (gradient,) = gradients(function, x)
        assert (result.item(), gradient.item()) == (4 * number, 20)
    assert calls == ["tpu"] * 3
    assert count("launches", gradients, function, x) == 1


def doubles(x):
    y = x + 1
    double_on_cpu(y)
    return y + 1


def test_a_custom_op_with_only_a_cpu_kernel(allow_fallback):
    calls.clear()
    with pytest.warns(torch.tpu.FallbackWarning, match="double_on_cpu.*test_compile.py"):
        assert compiled(doubles)(torch.ones(1, device="tpu")).item() == 5
    assert calls == ["cpu"]


def test_an_op_that_cannot_run_is_named_with_its_line():
    line = inspect.getsourcelines(doubles)[1] + 2
    message = rf"double_on_cpu.*test_compile.py:{line}: double_on_cpu\(y\)"
    with pytest.raises(NotImplementedError, match=message):
        compiled(doubles)(torch.ones(1, device="tpu"))


def test_an_error_in_a_trace_keeps_its_type_and_names_its_line():
    def function(x):
        y = x + 1
        return torch.bitwise_not(y.float()) + 1

    line = inspect.getsourcelines(function)[1] + 2
    with pytest.raises(NotImplementedError, match=rf"bitwise_not.*test_compile.py:{line}: return"):
        compiled(function)(torch.ones(2, device="tpu"))
    check(layer, torch.eye(2), torch.eye(2))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.optim.AdamW, {"lr": 0.1}),
        (torch.optim.Adam, {"lr": 0.1, "foreach": False}),
        (torch.optim.Adam, {"lr": torch.tensor(0.1)}),
        (torch.optim.SGD, {"lr": 0.1, "momentum": 0.9}),
    ],
    ids=["adamw", "adam-for-loop", "adam-tensor-rate", "sgd"],
)
def test_a_compiled_optimizer_settles_under_a_schedule(kind, options):
    def train(device, wrap):
        torch.manual_seed(0)
        model, x = nn.Linear(4, 2).to(device), torch.randn(3, 4).to(device)
        optimizer = kind(model.parameters(), **copy.deepcopy(options))
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        step, history = wrap(lambda: optimizer.step()), []
        for _ in range(9):
            optimizer.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            before = torch.tpu.stats()["ops"]
            step()
            stats = torch.tpu.stats()
            schedule.step()
            loss.item()
            history.append((stats["ops"] - before, stats["compiles"], counters["frames"]["total"]))
        return list(model.parameters()), history

    trained, history = train("tpu", torch.compile)
    assert_same(trained, train("cpu", lambda step: step)[0])
    settles = kind is not torch.optim.SGD or _versions.TRACES_NEGATED_FLOATS
    assert (set(history[5:]) == {(1, *history[-1][1:])}) == settles, history


def test_checkpointing_with_dropout_gives_eagers_gradients():
    def block(x, first, second):
        return x + functional.dropout(torch.tanh(x @ first), 0.5) @ second

    def function(x, *weights):
        for pair in (weights[:2], weights[2:]):
            x = checkpoint(block, x, *pair, use_reentrant=False)
        return x.square().mean()

    arguments = moved([torch.randn(4, 4) for _ in range(5)], "tpu")

    def run(function):
        torch.manual_seed(0)
        return gradients(function, *arguments)

    assert_same(run(compiled(function)), run(function))


@pytest.mark.slow
@pytest.mark.not_strict
@pytest.mark.parametrize(
    "estimator", ["estimate", pytest.param("compile_for", marks=pytest.mark.libtpu)]
)
def test_checkpointing_saves_memory_on_a_tpu(estimator):
    def region(x, weight):
        for _ in range(3):
            x = torch.tanh(x @ weight)
        return x

    def peak_bytes(call):
        @compiled
        def model(x, weight):
            for _ in range(4):
                x = call(region, x, weight)
            return x.square().sum()

        # Smaller activations would all fit in the chip's vector memory, which is not counted.
        arguments = torch.zeros(65536, 128).tpu(), torch.zeros(128, 128).tpu()
        with torch.tpu.precision("medium"), torch.tpu.capture() as programs:
            _results = gradients(model, *arguments)
        (program,) = programs
        return getattr(program, estimator)("v6e-1").peak_bytes

    recomputing = peak_bytes(functools.partial(checkpoint, use_reentrant=False))
    assert recomputing < 0.7 * peak_bytes(lambda function, *arguments: function(*arguments))


@pytest.mark.parametrize("shapes", [((12, 8), (3, 8, 4)), ((8, 12), (12, 4)), ((3, 4, 8), (8, 12))])
def test_grouped_products_compile_in_float32(shapes):
    def run(device, function):
        inputs = [x.detach().to(device).requires_grad_() for x in given]
        out = function(*inputs, torch.tensor([4, 8, 12], dtype=torch.int32).to(device))
        return [x.cpu() for x in (out, *torch.autograd.grad(out.square().sum(), inputs))]

    given = [torch.randn(shape) for shape in shapes]
    torch.testing.assert_close(
        run("tpu", compiled(lambda x, y, ends: torch._grouped_mm(x, y, ends))),
        run("cpu", torch._grouped_mm),
        rtol=1e-4,
        atol=1e-4,
    )


def test_optimization_barrier():
    def function(x, y):
        first, second = torch.tpu.ops.optimization_barrier([x.t() * 2, y.sin()])
        return torch.tpu.ops.optimization_barrier(first * second)

    x, y = torch.randn(2, 3), torch.randn(2)
    for run in (function, compiled(function)):
        with torch.tpu.capture() as programs:
            actual = gradients(run, x.tpu(), y.tpu())
        assert_same(actual, gradients(lambda x, y: x.t() * 2 * y.sin(), x, y))
        # Two in each direction, and one that hides the zero with which results are pinned.
        assert programs[0].stablehlo("v6e-1").count("optimization_barrier") == 5


def test_a_small_graph_with_an_effect_trains():
    """linalg's checks of their results take a token, which is one more input."""

    def gradient(solve, device):
        matrix = torch.tensor([[2.0, 1.0], [1.0, 3.0]], device=device, requires_grad=True)
        solve(matrix, torch.ones(2, 1, device=device)).sum().backward()
        return matrix.grad

    assert_same(gradient(compiled(torch.linalg.solve), "tpu"), gradient(torch.linalg.solve, "cpu"))
    empty = [torch.zeros(0, 0, size, device="tpu", requires_grad=True) for size in (0, 1)]
    assert compiled(torch.linalg.solve, dynamic=False)(*empty).shape == (0, 0, 1)


@pytest.mark.parametrize(
    "function",
    [lambda x: x.softmax(0), lambda x: (x.tanh(), x * 2)],
    ids=["the short way", "two outputs"],
)
def test_a_saved_output_may_not_be_changed_before_backward(function):
    for device, run in (("cpu", function), ("tpu", compiled(function))):
        result = run(torch.tensor([1.0, -2.0, 0.5], device=device, requires_grad=True))
        output = result[0] if isinstance(result, tuple) else result
        with pytest.raises(RuntimeError, match="modified (by an )?inplace"):
            output.add_(1).sum().backward()


def test_a_write_to_a_view_of_a_saved_tensor_spoils_no_gradient():
    x = torch.tensor([1.0, -2.0, 0.5], device="tpu", requires_grad=True)
    compiled(lambda x: x.softmax(0).view(1, 3))(x).add_(1)[0, 0].backward()
    host = moved(x, "cpu").requires_grad_()
    assert_same(x.grad, *torch.autograd.grad(host.softmax(0)[0], host))
