"""Recurrent networks run as loops, whatever their length, and give the CPU's results."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.nn.utils import rnn
from torch.utils._pytree import tree_leaves

KINDS = {
    "tanh": nn.RNN,
    "relu": functools.partial(nn.RNN, nonlinearity="relu"),
    "lstm": nn.LSTM,
    "gru": nn.GRU,
}
each_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def gradients(network, x, results, **options):
    loss = sum(y.square().sum() * (i + 1) for i, y in enumerate(tree_leaves(results)))
    return torch.autograd.grad(loss, [x, *network.parameters()], **options)


def check(use, network, x, tolerance=1e-4):
    def run(device):
        own, leaf = copy.deepcopy(network).to(device), x.detach().to(device).requires_grad_()
        results = use(own, leaf)
        return results, gradients(own, leaf, results)

    close = {"rtol": tolerance, "atol": tolerance}
    torch.testing.assert_close(run("tpu"), run("cpu"), check_device=False, **close)


def plainly(network, x):
    return network(x)


def in_two_halves(network, x):
    first, state = network(x[:3])
    second, state = network(x[3:], state)
    return first, second, state


def packing(lengths):
    def use(network, x):
        first = network.batch_first
        output, state = network(rnn.pack_padded_sequence(x, lengths, first, enforce_sorted=False))
        return rnn.pad_packed_sequence(output, first, 0.5, x.shape[first])[0], state

    return use


@each_kind
@pytest.mark.parametrize(
    "options", [{"bias": False}, {"num_layers": 2, "bidirectional": True, "batch_first": True}]
)
def test_layers_and_directions(kind, options):
    check(plainly, kind(3, 4, **options), torch.randn(5, 6, 3))


@each_kind
def test_a_state_passes_from_call_to_call(kind):
    network = kind(3, 4)
    check(in_two_halves, network, torch.randn(7, 2, 3))


@each_kind
@pytest.mark.parametrize("batch_first", [False, True])
def test_packed_sequences(kind, batch_first):
    network = kind(3, 4, 2, bidirectional=True, batch_first=batch_first)
    check(packing([2, 4, 1, 4, 3]), network, torch.randn(5, 5, 3))


def test_what_lies_beyond_a_length_is_never_read():
    x = torch.randn(4, 2, 3)
    x[2:, 0] = torch.nan
    check(packing([2, 4]), nn.GRU(3, 4, bidirectional=True), x)


@pytest.mark.parametrize(
    ("kind", "use"),
    [
        (nn.LSTM, in_two_halves),
        pytest.param(nn.GRU, packing([2, 5]), marks=pytest.mark.long),
        (nn.RNN, plainly),
    ],
    ids=["lstm", "gru", "tanh"],
)
def test_second_derivatives(kind, use):
    def penalty(network, x):
        return gradients(network, x, use(network, x), create_graph=True)

    check(penalty, kind(3, 4, bidirectional=True).double(), torch.randn(5, 2, 3).double(), 1e-9)


@pytest.mark.parametrize(
    ("network", "shape"),
    [(nn.LSTM(3, 4, proj_size=2), (3, 2, 3)), (nn.GRU(3, 4), (1, 2, 3)), (nn.LSTM(3, 4), (4, 3))],
    ids=["projected", "one step", "no batch"],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_other_forms(network, shape):
    check(plainly, network, torch.randn(shape))


def test_forward_mode_and_inference_mode():
    network, x = nn.RNN(3, 4), torch.randn(3, 2, 3)
    expected = torch.func.jvp(network, (x,), (x,))
    network, x = network.to("tpu"), x.to("tpu")
    torch.testing.assert_close(torch.func.jvp(network, (x,), (x,)), expected, check_device=False)
    with torch.inference_mode():
        torch.testing.assert_close(network(x), expected[0], check_device=False)


def test_autocast_computes_in_bfloat16():
    network, x = nn.LSTM(3, 4), torch.randn(6, 2, 3, requires_grad=True)
    expected = gradients(network, x, network(x))
    network, x = copy.deepcopy(network).to("tpu"), x.to("tpu")
    with torch.autocast("tpu"):
        results = network(x)
    assert results[0].dtype == torch.bfloat16
    actual = gradients(network, x, results)
    torch.testing.assert_close(actual, expected, rtol=0.05, atol=0.05, check_device=False)


def test_dropout_comes_between_layers_and_only_in_training():
    network, x = nn.GRU(3, 4, 2, dropout=0.5), torch.randn(5, 2, 3)
    check(plainly, network.eval(), x)
    plain = network(x)[1]
    output, dropped = network.train().to("tpu")(x.to("tpu"))
    torch.testing.assert_close(dropped[0].cpu(), plain[0])
    assert output.all() and not torch.allclose(dropped[1].cpu(), plain[1])


@pytest.mark.parametrize("is_packed", [False, True])
def test_new_lengths_stop_compiling(is_packed):
    network, counts = nn.LSTM(3, 4, bidirectional=True), []
    for length in (31, 29, 20, 27, 18, 23):
        use = packing([length, 9, length - 3]) if is_packed else plainly
        check(use, network, torch.randn(length, 3, 3))
        counts.append(torch.tpu.stats()["compiles"])
    assert counts[-1] == counts[1]


@pytest.mark.parametrize(
    ("lengths", "cause"), [([3, 0], "greater than 0"), ([2, 3], "sorted"), ([3], "batch_size")]
)
def test_bad_lengths_raise_what_the_cpu_raises(lengths, cause):
    with pytest.raises(RuntimeError, match=cause):
        rnn.pack_padded_sequence(torch.ones(3, 2, 4, device="tpu"), lengths)


def test_an_exported_program_has_the_same_results():
    network, x = nn.LSTM(3, 4), torch.randn(5, 2, 3)
    expected = network(x)
    network, x = network.to("tpu"), x.to("tpu")
    exported = torch.export.export(network, (x,)).run_decompositions().module()
    torch.testing.assert_close(exported(x), expected, check_device=False)
