"""Attention by the splash kernel, in Pallas's interpreter, against PyTorch's CPU."""

import math

import pytest
import torch
from torch.nn import functional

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


def assert_near(ours, expected):
    """Within four of bfloat16's steps at the size of the row, so that small rows count too."""
    for mine, theirs in zip(ours, expected, strict=True):
        assert mine.dtype == theirs.dtype
        assert torch.equal(mine.isnan(), theirs.isnan())
        mine, theirs = mine.float().nan_to_num(), theirs.float().nan_to_num()
        size = theirs.abs().amax(-1, keepdim=True) + theirs.abs().mean()
        assert ((mine - theirs).abs() / size.clamp(min=1e-30)).max() <= 2**-5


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
    disable("kernels")
    plain = {name: attend("tpu", *case[:2]) for name, case in cases.items()}
    disable()
    interpret("v6e")
    with torch.tpu.full_compiles():
        for name, (tensors, mask, is_expressed) in cases.items():
            ours = attend("tpu", tensors, mask)
            assert_near(ours, attend("cpu", tensors, mask))
            for mine, theirs in zip(ours, plain[name], strict=True):
                is_plain = torch.equal(mine.nan_to_num(), theirs.nan_to_num())
                assert is_plain != is_expressed or name == "nothing", name
    assert counts() == (2, 0)
    assert torch.tpu.stats()["compiles"] == 2
    assert torch.tpu.stats()["launches"] == len(cases)


def test_a_gradient_through_rows_that_weigh_all_keys_alike(interpret):
    interpret("v6e")
    mask = masks()["the lowest number"][0]
    assert_near(attend("tpu", inputs(), mask), attend("cpu", inputs(), mask))


@pytest.mark.parametrize(
    ("chip", "shapes", "options"),
    [
        ("v5e", {"queries": 1300, "keys": 1030}, {"is_causal": True}),
        ("v5p", {"queries": 1024, "keys": 2048, "heads": (4, 2)}, {"scale": 0.2}),
        ("v6e", {"keys": 4700, "batch": 1, "depths": (192, 128)}, {}),  # dq has its own kernel
        ("tpu7x", {"queries": 2048, "keys": 2048, "depths": (64, 64)}, {"is_causal": True}),
    ],
)
def test_each_chips_blocks(interpret, chip, shapes, options):
    interpret(chip)
    tensors = inputs(**shapes)
    assert_near(attend("tpu", tensors, **options), attend("cpu", tensors, **options))
    assert counts() == (2, 0)


def test_every_mode_and_torch_compile(interpret, fresh_dynamo):
    tensors = inputs(batch=1)
    tensors[0][0, 1, 700, 2] = math.nan
    expected = attend("cpu", inputs(batch=1), is_causal=True)
    interpret("v6e")
    compiled = torch.compile(functional.scaled_dot_product_attention, fullgraph=True)
    for mode, function in (("strict", torch.tpu.ops.splash_sdpa), ("fused", compiled)):
        with torch.tpu.set_eager_mode(mode), torch.tpu.capture() as programs:
            assert_near(attend("tpu", inputs(batch=1), None, function, is_causal=True), expected)
        text = "".join(program.stablehlo() for program in programs)
        assert text.count("callee = @tuned_attention_backward_") and counts() == (2, 0)
    assert_near(attend("tpu", tensors, is_causal=True)[:2], attend("cpu", tensors, is_causal=True)[:2])


@pytest.mark.parametrize("kind", ["none", "padding"])
def test_varying_lengths_share_a_kernel(interpret, kind):
    interpret("tpu7x")

    def run(length):
        tensors = inputs(length, length, batch=1)
        mask = (torch.arange(length) >= length // 3)[None] if kind == "padding" else None
        assert_near(attend("tpu", tensors, mask), attend("cpu", tensors, mask))

    with torch.tpu.full_compiles():
        for length in (1100, 1300, 1700):
            run(length)
        before = torch.tpu.stats()["compiles"]
        for length in (1201, 1999, 1444):
            run(length)
    assert torch.tpu.stats()["compiles"] == before
    assert counts() == (4, 0)  # for the first length, and for the bound
