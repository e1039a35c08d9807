"""scaled_dot_product_attention, whole and tile by tile."""

import pytest
import torch
from torch.nn import functional

attention = functional.scaled_dot_product_attention

LONG = 1300  # is tiled, and no multiple of a tile


def tensors(length, keys=None, heads=2, key_heads=2, depth=8, value_depth=8, dtype=torch.float32):
    torch.manual_seed(0)
    keys = keys or length
    shapes = (heads, length, depth), (key_heads, keys, depth), (key_heads, keys, value_depth)
    return [torch.randn(1, *shape).to(dtype) for shape in shapes]


def results(device, inputs, dtype=None, **options):
    leaves = [x.to(device, dtype if x.is_floating_point() else None).detach() for x in inputs]
    floats = [x.requires_grad_() for x in leaves if x.is_floating_point()]
    out = attention(*leaves, **options)
    return [x.detach().cpu() for x in (out, *torch.autograd.grad(out.sin().sum(), floats))]


def masks(kind, length):
    generator = torch.Generator().manual_seed(1)
    if kind == "bias":
        return [torch.randn(2, 1, length, generator=generator)]
    keeps = torch.rand(length, length, generator=generator) < 0.5
    keeps[3] = False
    return [keeps] if kind == "mask" else []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sizes", "mask", "options"),
    [
        ({}, None, {"is_causal": True}),
        ({"keys": 1700, "heads": 4}, None, {"is_causal": True, "enable_gqa": True}),
        ({"value_depth": 4}, "mask", {"scale": 0.5}),
        ({}, "bias", {}),
    ],
)
def test_long_sequences(sizes, mask, options):
    inputs = [*tensors(LONG, **sizes), *masks(mask, LONG)]
    with torch.tpu.capture() as programs:
        actual = results("tpu", inputs, **options)
    assert not any(f"2x1x{LONG}x{LONG}" in program.stablehlo() for program in programs)
    assert "stablehlo.while" in programs[0].stablehlo()
    for ours, exact in zip(actual, results("cpu", inputs, torch.float64, **options), strict=True):
        torch.testing.assert_close(ours, exact.float(), rtol=0, atol=1e-5 * exact.abs().max())


@pytest.mark.parametrize("mask", [None, "mask", "bias"])
def test_short_sequences_in_bfloat16(mask):
    inputs = [*tensors(19, value_depth=4, dtype=torch.bfloat16), *masks(mask, 19)]
    inputs = [x.bfloat16() if x.is_floating_point() else x for x in inputs]
    pairs = zip(results("tpu", inputs), results("cpu", inputs, torch.float64), strict=True)
    for ours, exact in pairs:  # weights, results and their gradients are each rounded to 8 bits
        torch.testing.assert_close(ours.double(), exact, rtol=0, atol=2**-6 * exact.abs().max())


@pytest.mark.slow
def test_backward_drops_the_weights_that_forward_dropped():
    keep = 1024 / LONG  # each weight is then a power of two, which adds up alike in any order
    query, key, _ = (x.to("tpu") for x in tensors(LONG))
    value = torch.ones(1, 2, LONG, 8).to("tpu").requires_grad_()
    out = attention(query * 0, key, value, dropout_p=1 - keep)
    out.sum().backward()
    kept_share = out.detach()[..., 0].cpu() * keep
    assert kept_share.mean() == pytest.approx(keep, abs=0.002)
    assert kept_share.std() == pytest.approx((keep * (1 - keep) / LONG) ** 0.5, rel=0.1)
    torch.testing.assert_close(value.grad.sum(2), out.detach().sum(2), rtol=1e-6, atol=0)


def estimate_for_v6e(batch, length, depth=128):
    """The compiler needs only the text, so the tensors hold no data and nothing runs."""

    class Step(torch.nn.Module):
        def forward(self, query, key, value, grad):
            forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
            backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
            out, logsumexp = forward(query, key, value, 0.0, True)
            return out, *backward(grad, query, key, value, out, logsumexp, 0.0, True)

    from torch_tpu import export

    inputs = tuple(torch.empty(batch, 8, length, depth, dtype=torch.bfloat16) for _ in range(4))
    return export.export(torch.export.export(Step(), inputs)).compile_for("v6e-1")


@pytest.mark.slow
@pytest.mark.libtpu
def test_32768_tokens_fit_in_2_gibibytes():
    assert estimate_for_v6e(1, 32768).peak_bytes < 2 << 30


def test_googles_names():
    inputs = tensors(9, heads=4)
    actual = torch.tpu.ops.splash_sdpa(*(x.to("tpu") for x in inputs), block_q=512)
    torch.testing.assert_close(actual.cpu(), attention(*inputs, is_causal=True, enable_gqa=True))
    with pytest.raises(TypeError, match="segment_ids"):
        torch.tpu.ops.splash_sdpa(*inputs, segment_ids=None)

    rows, matrices = torch.randn(7, 4), torch.randn(3, 4, 8)
    sizes = torch.tensor([2, 0, 5])
    actual = torch.tpu.ops.ragged_dot(rows.to("tpu"), matrices.to("tpu"), sizes.to("tpu"))
    expected = torch.cat([rows[:2] @ matrices[0], rows[2:] @ matrices[2]])
    torch.testing.assert_close(actual.cpu(), expected)
