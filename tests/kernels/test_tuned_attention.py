"""Attention by the splash kernel, in Pallas's interpreter, against PyTorch's CPU."""

import math
import re

import pytest
import torch
from torch.nn import functional
from torch.nn.attention import flex_attention as flex

pytestmark = [pytest.mark.slow, pytest.mark.needs("kernels")]

LENGTH = 1100  # three blocks of 512, the last nearly empty
LOWEST = torch.finfo(torch.bfloat16).min


def inputs(queries=LENGTH, keys=LENGTH, batch=2, heads=(2, 1), depths=(80, 80)):
    """A query, a key, a value and the output's gradient."""
    generator = torch.Generator().manual_seed(0)
    shapes = (
        (heads[0], queries, depths[0]),
        (heads[1], keys, depths[0]),
        (heads[1], keys, depths[1]),
        (heads[0], queries, depths[1]),
    )
    return [torch.randn(batch, *shape, generator=generator).bfloat16() for shape in shapes]


def attend(device, tensors, mask=None, function=functional.scaled_dot_product_attention, **options):
    *leaves, grad = (x.to(device, copy=True) for x in tensors)
    if mask is not None:
        options["attn_mask"] = mask.to(device)
    out = function(*(x.requires_grad_() for x in leaves), enable_gqa=True, **options)
    grads = torch.autograd.grad(out, leaves, grad)
    return [x.cpu() for x in (out.detach(), *grads)]


def on_cpu(tensors, mask=None, **options):
    mask = mask.float() if mask is not None and mask.is_floating_point() else mask
    return attend("cpu", [x.float() for x in tensors], mask, **options)


def assert_near(ours, exact):
    """The first bound is the plain form's. One key too many in a thousand breaks the second."""
    for mine, theirs in zip(ours, exact, strict=True):
        assert mine.dtype == torch.bfloat16
        assert torch.equal(mine.isnan(), theirs.isnan())
        mine, theirs = mine.float().nan_to_num(), theirs.nan_to_num()
        torch.testing.assert_close(mine, theirs, rtol=0, atol=2**-6 * theirs.abs().max())
        assert (mine - theirs).norm() <= 2**-7 * theirs.norm()


def same(first, second):
    return torch.equal(first.nan_to_num(), second.nan_to_num())


def counts():
    stats = torch.tpu.stats()
    return stats["tuned_kernels"], stats["refused_kernels"]


def masks():
    """Each with whether the kernel can express it."""
    query, key = torch.arange(LENGTH)[:, None], torch.arange(LENGTH)
    causal, sizes = query >= key, torch.tensor([600, 37]).view(2, 1, 1, 1)
    left_padded = causal & (key >= sizes)
    zeros = torch.zeros(2, 1, LENGTH, LENGTH, dtype=torch.bfloat16)
    return {
        "right padding": (causal & (key < LENGTH - sizes), True),
        "left padding": (left_padded, True),
        "window": (causal & (query - key < sizes), True),
        "documents": (query // sizes == key // sizes, True),
        "a hole": ((key < sizes) | (key > 2 * sizes // 3 + 500), True),
        "nothing": (key < 0 * sizes, True),
        "the lowest number": (zeros.masked_fill(~left_padded, LOWEST), True),
        "minus ten thousand": (zeros.masked_fill(key >= sizes, -1e4), True),
        "minus two": (zeros.masked_fill(key >= sizes, -2), False),
        "rows of minus ten thousand": (zeros.masked_fill(~left_padded, -1e4), False),
        "stripes": ((query + key) % sizes.clamp(max=3) == 0, False),
        "a slope": (zeros + (key - query).clamp(max=0).bfloat16() / 64, False),
    }


def test_masks_are_data(interpret, disable):
    """Two programs, for the two dtypes of a mask, serve all. Only the kernel rounds otherwise."""
    cases = {}
    for name, (mask, is_expressed) in masks().items():
        tensors = inputs()
        if mask.dtype != torch.bool:  # no loss looks at a row that is all padding
            tensors[3] *= (mask == 0).any(-1, keepdim=True)
        cases[name] = tensors, mask.expand(2, 1, LENGTH, LENGTH).contiguous(), is_expressed
    for place, name in enumerate(("query", "key", "value")):
        tensors = inputs()
        tensors[place][0, 0, 3, 5] = math.nan
        cases[f"NaN in a hidden {name}"] = tensors, cases["left padding"][1], False
    cases["a gradient in the padding"] = inputs(), cases["the lowest number"][1], False
    disable("kernels")
    plain = {name: attend("tpu", *case[:2]) for name, case in cases.items()}
    disable()
    interpret("v6e")
    with torch.tpu.full_compiles():
        for name, (tensors, mask, is_expressed) in cases.items():
            ours = attend("tpu", tensors, mask)
            assert_near(ours, on_cpu(tensors, mask))
            is_plain = list(map(same, ours, plain[name]))
            if name == "a gradient in the padding":
                assert not is_plain[0]  # only the backward pass knows of it
            else:
                assert is_plain == [name == "nothing" or not is_expressed] * 4, name
    assert counts() == (2, 0)
    assert torch.tpu.stats()["compiles"] == 2
    assert torch.tpu.stats()["launches"] == len(cases)


@pytest.mark.long
@pytest.mark.parametrize(
    ("chip", "shapes", "options"),
    [
        ("v5e", {"queries": 1300, "keys": 1030}, {"is_causal": True}),
        ("v5p", {"queries": 1024, "keys": 2048, "heads": (4, 2)}, {"scale": 0.2}),
        ("v6e", {"keys": 4700, "batch": 1, "depths": (192, 128)}, {}),  # dq has its own kernel
        ("v6e", {"queries": 512, "keys": 600, "heads": (32, 8), "batch": 2}, {"is_causal": True}),
        ("tpu7x", {"queries": 2048, "keys": 2048, "depths": (64, 64)}, {"is_causal": True}),
    ],
)
def test_each_chips_blocks(interpret, chip, shapes, options):
    interpret(chip)
    tensors = inputs(**shapes)
    assert_near(attend("tpu", tensors, **options), on_cpu(tensors, **options))
    assert counts() == (2, 0)


def test_every_mode_and_torch_compile(interpret, fresh_dynamo):
    tensors = inputs(batch=1)
    tensors[0][0, 1, 700, 2] = math.nan
    expected = on_cpu(inputs(batch=1), is_causal=True)
    interpret("v6e")
    compiled = torch.compile(functional.scaled_dot_product_attention, fullgraph=True)
    for mode, function in (("strict", torch.tpu.ops.splash_sdpa), ("fused", compiled)):
        with torch.tpu.set_eager_mode(mode), torch.tpu.capture() as programs:
            assert_near(attend("tpu", inputs(batch=1), None, function, is_causal=True), expected)
        text = "".join(program.stablehlo() for program in programs)
        assert text.count("callee = @tuned_attention_backward_") and counts() == (2, 0)
    assert_near(attend("tpu", tensors, is_causal=True)[:2], on_cpu(tensors, is_causal=True)[:2])


@pytest.mark.parametrize("kind", ["none", pytest.param("padding", marks=pytest.mark.long)])
def test_varying_lengths_share_a_kernel(interpret, kind):
    interpret("tpu7x")

    def run(length):
        tensors, mask = inputs(length, length, batch=1), None
        if kind == "padding":
            mask = torch.full((length, length), LOWEST, dtype=torch.bfloat16).triu(1)
            mask[:, : length // 3] = LOWEST
            tensors[3][:, :, : length // 3] = 0
        assert_near(attend("tpu", tensors, mask), on_cpu(tensors, mask))

    with torch.tpu.full_compiles():
        for length in (1100, 1300, 1700):
            run(length)
        before = torch.tpu.stats()["compiles"]
        for length in (1201, 1999, 1444):
            run(length)
    assert torch.tpu.stats()["compiles"] == before
    assert counts() == (4, 0)  # for the first length, and for the bound


@pytest.mark.long
def test_flex_attention(interpret, disable, fresh_dynamo):
    tensors, query, key = inputs(), torch.arange(LENGTH)[:, None], torch.arange(LENGTH)

    def run(ids, uses_logsumexp=False):
        def is_kept(b, h, q, k):
            return (ids[b, q] == ids[b, k]) & (q > k)

        def function(*leaves, **options):
            out, extras = flex.flex_attention(
                *leaves, block_mask=mask, return_aux=flex.AuxRequest(lse=True), **options
            )
            return out + (extras.lse * weight).nan_to_num(neginf=0).bfloat16()[..., None]

        ids, weight = ids.to("tpu"), torch.tensor(float(uses_logsumexp)).to("tpu")
        mask = flex.create_block_mask(is_kept, 2, 2, LENGTH, LENGTH, "tpu")
        return attend("tpu", tensors, function=function)

    documents, stripes = key // torch.tensor([[600], [37]]), key % torch.tensor([[2], [3]])
    disable("kernels")
    plain = run(stripes), run(documents, uses_logsumexp=True), run(documents)
    disable()
    interpret("v6e")
    assert all(map(same, run(stripes), plain[0]))
    assert_near(run(documents, uses_logsumexp=True), [x.float() for x in plain[1]])
    ours = run(documents)
    assert not any(map(same, ours, plain[2]))
    mask = (documents[:, None, :, None] == documents[:, None, None]) & (query > key)
    assert_near(ours, on_cpu(tensors, mask))
    assert counts() == (2, 0)


@pytest.mark.long
def test_flex_attention_with_no_mask_searches_none(interpret, fresh_dynamo):
    interpret("v6e")
    tensors = inputs(keys=1300)
    with torch.tpu.full_compiles(), torch.tpu.capture() as programs:
        ours = attend("tpu", tensors, function=flex.flex_attention)
    assert_near(ours, on_cpu(tensors))
    assert counts() == (2, 0)
    text = "".join(program.stablehlo() for program in programs)
    reduced = re.findall(r"\}\) \{dimensions = .*", text)
    assert reduced and not any(f"{LENGTH}x1300" in line for line in reduced)


@pytest.mark.parametrize("length", [40, LENGTH])
def test_rows_that_a_huge_bias_hides_have_the_gradients_of_the_unfused_form(interpret, length):
    """Values of another depth keep the CPU from its fused op."""
    interpret("v6e")
    tensors = inputs(length, length, batch=1, depths=(64, 72))
    places = torch.arange(length)
    is_seen = (places[:, None] >= places) & (places >= 9)
    mask = torch.zeros(length, length, dtype=torch.bfloat16).masked_fill(~is_seen, LOWEST)
    assert_near(attend("tpu", tensors, mask), on_cpu(tensors, mask))
    assert counts() == (2 * (length == LENGTH), 0)


def test_a_large_scale_keeps_the_plain_form(interpret):
    interpret("v6e")
    tensors = inputs(batch=1)
    assert_near(attend("tpu", tensors, scale=3.0), on_cpu(tensors, scale=3.0))
    assert counts() == (0, 0)
