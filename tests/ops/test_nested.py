"""Nested tensors: the basics of strided ones, their fallback, and attention over jagged ones."""

import io

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:.*nested.tensor")


@pytest.mark.parametrize(
    "shapes", [[(2, 3), (1, 3)], [(2, 3), (3, 2)], [(2, 2), (2, 2)], [(1,), (3,)]]
)
def test_nesting_keeps_values_and_gradients(shapes):
    def program(device):
        torch.manual_seed(0)
        parts = [torch.randn(shape).to(device).requires_grad_() for shape in shapes]
        nested = torch.nested.as_nested_tensor(parts)
        padded = nested.to_padded_tensor(-1.0)
        gradients = torch.autograd.grad(padded.square().sum(), parts)
        return padded, gradients, nested[1], nested.clone().unbind(), nested.cpu().unbind()

    assert_close(program("tpu"), program("cpu"), check_device=False)


def test_loading_onto_the_device_and_moving_a_view_back():
    nested, stream = (
        torch.nested.nested_tensor([torch.randn(2, 4), torch.randn(3, 4)]),
        io.BytesIO(),
    )
    torch.save(nested, stream)
    stream.seek(0)
    loaded = torch.load(stream, map_location="tpu")
    assert loaded.is_tpu
    assert_close(loaded.chunk(2, -1)[1].cpu().unbind(), nested.chunk(2, -1)[1].unbind())


def sequences(lengths, device, heads=2, seed=0):
    generator = torch.Generator().manual_seed(seed)
    parts = (torch.randn(length, heads, 4, generator=generator) for length in lengths)
    return [part.to(device).requires_grad_() for part in parts]


@pytest.mark.filterwarnings("ignore::torch_tpu._ops._fallback.FallbackWarning")
def test_other_strided_ops_fall_back(allow_fallback):
    def program(device):
        parts = sequences([3, 1], device)
        nested = torch.nested.as_nested_tensor(parts).transpose(1, 2).contiguous()
        result = F.scaled_dot_product_attention(nested, nested, nested.relu()).to_padded_tensor(0)
        written = nested.detach().clone()
        written.mul_(2)
        return result, torch.autograd.grad(result.square().sum(), parts), written.unbind()

    assert_close(program("tpu"), program("cpu"), check_device=False)


def jagged(parts):
    """Its sequences, with the heads first."""
    offsets = torch.tensor([0, *map(len, parts)]).cumsum(0).to(parts[0].device)
    return torch.nested.nested_tensor_from_jagged(torch.cat(parts), offsets).transpose(1, 2)


def attend_to_each(queries, keys, **options):
    pairs = ((q.transpose(0, 1), k.transpose(0, 1)) for q, k in zip(queries, keys, strict=True))
    results = [F.scaled_dot_product_attention(q, k, -k, **options) for q, k in pairs]
    return torch.cat(results, 1)


def attend_to_all(queries, keys, **options):
    query = jagged(queries)
    key = query if keys is queries else jagged(keys)
    result = F.scaled_dot_product_attention(query, key, -key, **options)
    assert result.shape == query.shape
    return result.values()


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


@pytest.mark.parametrize(
    ("key_lengths", "key_heads", "options"),
    [
        (None, 2, {}),
        long(None, 2, {"is_causal": True, "scale": 0.3}),
        long([2, 6, 0, 1], 2, {}),
        long([2, 6, 3, 1], 1, {"is_causal": True, "enable_gqa": True}),
    ],
)
def test_jagged_attention_is_that_of_each_sequence(key_lengths, key_heads, options):
    def program(attend, device):
        queries = sequences([3, 0, 5, 2], device)
        keys = sequences(key_lengths, device, key_heads, seed=1) if key_lengths else queries
        result = attend(queries, keys, **options)
        return result, torch.autograd.grad(result.square().sum(), queries + keys)

    assert_close(program(attend_to_all, "tpu"), program(attend_to_each, "cpu"), check_device=False)


@pytest.mark.long
def test_jagged_attention_skips_the_holes_between_sequences():
    batch = torch.randn(2, 5, 2, 4)
    parts = [batch[0, 1:4], batch[1, 2:4]]
    batch[:, 0] = batch[:, 4] = torch.nan
    starts, lengths = torch.tensor([[1, 2], [3, 2]]).to("tpu")
    x = torch.nested.narrow(batch.to("tpu"), 1, starts, lengths, torch.jagged).transpose(1, 2)
    result = torch.cat(F.scaled_dot_product_attention(x, x, -x).unbind(), 1)
    assert_close(result.cpu(), attend_to_each(parts, parts))


@pytest.mark.long
def test_jagged_attention_stops_compiling_as_lengths_vary():
    counts = []
    for step in range(12):
        parts = sequences([31 - step, 7 + 5 * step % 11, 12 + step % 3], "cpu", seed=step)
        values = torch.cat(parts).detach().to("tpu")
        offsets = torch.tensor([0, *map(len, parts)]).cumsum(0).to("tpu")
        x = torch.nested.nested_tensor_from_jagged(values, offsets).transpose(1, 2)
        result = F.scaled_dot_product_attention(x, x, -x).values()
        assert_close(result.cpu(), attend_to_each(parts, parts).detach())
        counts.append(torch.tpu.stats()["compiles"])
    assert counts[-1] == counts[5]


@pytest.mark.long
def test_jagged_attention_compiles(fresh_dynamo):
    def attend(x):
        return F.scaled_dot_product_attention(x, x, -x, is_causal=True).values()

    parts = sequences([3, 5, 2], "tpu")
    result = torch.compile(attend, fullgraph=True)(jagged(parts))
    assert_close(result, attend_to_each(parts, parts, is_causal=True))


def test_jagged_attention_refuses_batches_of_different_sizes():
    query, key = jagged(sequences([1, 2], "tpu")), jagged(sequences([3], "tpu"))
    with pytest.raises(RuntimeError, match="same number of sequences"):
        F.scaled_dot_product_attention(query, key, key)
