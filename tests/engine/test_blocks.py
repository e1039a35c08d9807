"""Work that repeats compiles once, as blocks, until it has earned a program of its own."""

import contextlib
import copy

import pytest
import torch
from torch import nn

from bench.jobs.programs import decoder
from torch_tpu import _core

pytestmark = pytest.mark.needs("blocks")


def counts_of(work):
    """With nothing compiled before. The result is checked against the CPU's."""
    torch.tpu.synchronize()
    _core.call("tt_clear_programs")
    torch.tpu.reset_stats()
    torch.manual_seed(0)
    with torch.tpu.capture() as programs:
        result = [each.cpu() for each in work("tpu")]
    counts = torch.tpu.stats()
    torch.manual_seed(0)
    torch.testing.assert_close(result, [each.cpu() for each in work("cpu")], rtol=1e-3, atol=1e-4)
    texts = {program.stablehlo() for program in programs}
    lines = [text.count("\n") for text in texts]
    return counts | {"programs": len(texts), "lines": sum(lines), "longest": max(lines)}


def assert_length_costs_little(work, short, long):
    few, many = (counts_of(lambda device, n=n: work(device, n)) for n in (short, long))
    assert many["longest"] <= 2 * few["longest"]
    assert many["lines"] <= 2 * few["lines"]
    assert many["programs"] <= few["programs"] + 12


def one_step(model, device, loss_of, optimizer=torch.optim.SGD, **settings):
    model = model.to(device)
    optimizer = optimizer(model.parameters(), lr=1e-3, **settings)
    loss = loss_of(model)
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    return [loss.detach(), *(each.detach() for each in model.parameters())]


def alternating_layers(device, depth):
    words = torch.randint(16, (2, 5)).to(device)
    return one_step(decoder(depth, 8, 16, window=2), device, lambda m: m(words).square().mean())


def encoder_and_decoder(device, depth):
    model = nn.Transformer(8, 2, depth, depth, 16, dropout=0, batch_first=True)
    x, y = torch.randn(2, 5, 8).to(device), torch.randn(2, 3, 8).to(device)
    return one_step(model, device, lambda model: (model(x, y) * y).mean())


def plain_loop(device, depth):
    weights = nn.ParameterList(torch.randn(4, 4) / 2 for _ in range(8 * depth))

    def loss_of(weights):
        x = torch.ones(3, 4).to(device)
        for weight in weights:
            x = x + (x @ weight).tanh() / 8
        return x.mean()

    return one_step(weights, device, loss_of)


@pytest.mark.parametrize("model", [alternating_layers, encoder_and_decoder, plain_loop])
def test_depth_costs_no_more_compiling(model):
    assert_length_costs_little(model, 12, 36)


def growing_sequence(device, count):
    table = torch.randn(16, 16).to(device)
    words = torch.zeros(1, dtype=torch.long, device=device)
    for _ in range(count):
        words = torch.cat([words, (table[words].tanh() @ table).mean(0).argmax()[None]])
    return [words]


def test_a_short_loop_of_growing_sizes_is_not_unrolled():
    few, many = (counts_of(lambda device, n=n: growing_sequence(device, n)) for n in (20, 40))
    assert many["longest"] <= 1.5 * few["longest"]


def shrinking_slices(device, count):
    values = torch.randn(count).to(device)
    return [sum((values[i] < values[i + 1 :]).sum() for i in range(count - 1))]


def reading_each_pass(device, count):
    x = torch.ones(3).to(device)
    for _ in range(count):
        x = (x * 0.9).cos() + float(x[0] > 0.5)
    return [x]


def cell_with_backward(device, count):
    cell, points = nn.GRUCell(2, 3), torch.randn(count, 1, 2).to(device)

    def loss_of(cell):
        states = [None]
        for point in points:
            states.append(cell(point, states[-1]))
        return torch.stack(states[1:]).mean()

    return one_step(cell, device, loss_of)


def under_autocast(device, count):
    x, weight = torch.ones(2, 4).to(device), torch.eye(4).roll(1, 0).to(device)
    with torch.autocast(device, torch.bfloat16):
        for _ in range(count):
            x = (x @ weight).float().neg()
    return [x]


@pytest.mark.parametrize(
    "loop",
    [growing_sequence, shrinking_slices, reading_each_pass, cell_with_backward, under_autocast],
)
def test_ten_times_the_passes_compile_a_few_more_programs(loop):
    few, many = (counts_of(lambda device, n=n: loop(device, n)) for n in (100, 1000))
    assert many["programs"] <= few["programs"] + 16
    assert many["longest"] <= max(2 * few["longest"], 1000)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (torch.optim.AdamW, {"amsgrad": True}),
        (torch.optim.AdamW, {"fused": True}),
        (torch.optim.Adagrad, {"fused": True, "lr_decay": 0.1}),
        (torch.optim.SGD, {"momentum": 0.9, "weight_decay": 0.1}),
        (torch.optim.RMSprop, {}),
    ],
)
def test_an_optimizer_over_many_tensors_compiles_each_kind_once(kind, settings):
    def work(device, count):
        model = nn.ParameterList(torch.randn(2 + i % 3, 2) for i in range(count))
        return one_step(model, device, lambda m: torch.cat(list(m)).sin().sum(), kind, **settings)

    assert_length_costs_little(work, 300, 1200)


@pytest.mark.parametrize("op", ["zero_", "copy_", "clone", "norm"])
def test_list_ops_that_compute_little_are_split_rightly(op, mode):
    def work(device):
        first, second = ([torch.randn(3).to(device) for _ in range(1500)] for _ in range(2))
        arguments = (first, second) if op == "copy_" else (first,)
        return [*(getattr(torch, f"_foreach_{op}")(*arguments) or ()), *first, *second]

    assert counts_of(work)["programs"] < 16


def test_a_compiled_graph_is_split_too(fresh_dynamo):
    """Its random numbers and its checks go with their ops."""

    def function(x, weights, rows):
        for weight in weights:
            x = nn.functional.dropout((x @ weight).tanh(), 0.1)[rows] + x
        return x

    compiled = torch.compile(function, backend="tpu")
    weights = [(torch.randn(4, 4) / 4).to("tpu").requires_grad_() for _ in range(24)]
    x, rows = torch.randn(3, 4).to("tpu"), torch.tensor([2, 0, 1]).to("tpu")

    def run():
        torch.manual_seed(0)
        with torch.tpu.capture() as programs:
            gradients = torch.autograd.grad(compiled(x, weights, rows).sum(), weights)
        return [each.cpu() for each in gradients], len(programs)

    in_blocks, launches = run()
    with pytest.raises(IndexError):
        compiled(x, weights, rows + 1).cpu()
    with torch.tpu.full_compiles():
        whole, one = run()
    torch.testing.assert_close(in_blocks, whole)
    assert launches > 8 and one == 1


def cost_of_passes(count):
    weight = (torch.arange(9.0).view(3, 3) / 9 - 0.4).to("tpu").requires_grad_()
    x = torch.ones(2, 3).to("tpu")
    torch.tpu.reset_stats()
    for _ in range(count):
        x = (x @ weight + 1).tanh()
    torch.autograd.grad(x.sum(), weight)[0].cpu()
    return torch.tpu.stats()


def test_steps_that_keep_differing_stop_compiling():
    _core.call("tt_clear_programs")
    compiles = [cost_of_passes(count)["compiles"] for count in range(9, 36)]
    assert not any(compiles[-12:])


def loss_over_examples(examples, device, with_gradient):
    scale = torch.ones(4).to(device).requires_grad_(with_gradient)
    scaled = [each.to(device) * scale for each in examples]
    loss = sum((each[:, None] - each).square().amax(1).mean() for each in scaled)
    return [loss, *(torch.autograd.grad(loss, scale) if with_gradient else ())]


@pytest.mark.parametrize(("with_gradient", "most_steps"), [(False, 0), (True, 4)])
def test_a_loop_over_examples_settles_though_any_may_have_one_row(with_gradient, most_steps):
    """Eight examples, each with one row or more, would be 256 programs. The backward pass also
    differs in its ops, so a rare order of the examples still makes a new block."""
    _core.call("tt_clear_programs")
    torch.manual_seed(0)
    compiles = []
    for _ in range(80):
        examples = [torch.rand(int(torch.randint(1, 4, ())), 4) for _ in range(8)]
        torch.tpu.reset_stats()
        outcomes = (loss_over_examples(examples, each, with_gradient) for each in ("tpu", "cpu"))
        torch.testing.assert_close(*outcomes, check_device=False)
        compiles.append(torch.tpu.stats()["compiles"])
    assert sum(map(bool, compiles[-40:])) <= most_steps, str(compiles)


def train_until_steady(model):
    """Gives the launches and the loss of each step."""
    optimizer, x = torch.optim.SGD(model.parameters(), 1e-3), torch.ones(2, 4).to("tpu")
    history = []
    while len(history) < 5000:
        torch.tpu.reset_stats()
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        history.append((torch.tpu.stats()["launches"], loss.item()))
        if not torch.tpu.stats()["provisional_launches"]:
            break
    return history


@pytest.mark.slow
def test_a_steady_step_is_promoted_at_a_fixed_step_to_the_program_of_a_full_compile():
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(60)))
    histories, texts = [], []
    for is_given in (False, False, True):
        _core.call("tt_clear_programs")
        effort = torch.tpu.full_compiles() if is_given else contextlib.nullcontext()
        with effort, torch.tpu.capture() as programs:
            histories.append(train_until_steady(copy.deepcopy(model).to("tpu")))
        texts.append(programs[-1].stablehlo())
    first, again, given = histories
    assert first == again and first[0][0] > 8 and first[-1][0] == 1
    assert len(given) == 1 and texts[0] == texts[2]
