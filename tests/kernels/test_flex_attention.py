"""FlexAttention against dense attention on the CPU, which PyTorch's own cannot differentiate."""

import math

import pytest
import torch
from torch.nn.attention import flex_attention as flex

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("fresh_dynamo")]

BATCH, HEADS, LENGTH, DEPTH = 2, 4, 600, 16


def causal(_device):
    return None, lambda b, h, q, k: q >= k, ()


def window(_device):
    return None, lambda b, h, q, k: (q >= k) & (q - k < 40), ()


def documents(device):
    ids = (torch.arange(LENGTH) // torch.tensor([[170], [290]])).to(device)
    return None, lambda b, h, q, k: ids[b, q] == ids[b, k], ()


def alibi(device):
    slopes = torch.linspace(0.01, 0.2, HEADS).to(device).requires_grad_()
    return lambda s, b, h, q, k: s + slopes[h] * (k - q), causal(device)[1], (slopes,)


def soft_cap(_device):
    return lambda s, b, h, q, k: 2 * torch.tanh(s / 2), None, ()


def empty_rows(_device):
    return None, lambda b, h, q, k: (q > 300 + h) & (k < q), ()


def dense(query, key, value, score_mod, mask_mod):
    key, value = (x.repeat_interleave(HEADS // x.size(1), 1) for x in (key, value))
    scores = query @ key.mT / math.sqrt(DEPTH)
    where = torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij")
    scores = score_mod(scores, *where) if score_mod else scores
    is_kept = mask_mod(*where) if mask_mod else torch.ones_like(scores, dtype=torch.bool)
    is_empty = ~is_kept.any(-1, keepdim=True)
    scores = scores.masked_fill(~is_kept & ~is_empty, -math.inf)
    logsumexp = scores.logsumexp(-1).masked_fill(is_empty[..., 0], -math.inf)
    return scores.softmax(-1).masked_fill(is_empty, 0) @ value, logsumexp


def inputs(device, key_heads=2, dtype=torch.float32):
    torch.manual_seed(0)
    shapes = [(BATCH, heads, LENGTH, DEPTH) for heads in (HEADS, key_heads, key_heads)]
    return [torch.randn(shape).bfloat16().to(device, dtype).requires_grad_() for shape in shapes]


def with_gradients(out, logsumexp, leaves):
    loss = out.float().sin().sum() + logsumexp.nan_to_num(neginf=0).cos().sum()
    return [x.detach().cpu().float() for x in (out, logsumexp, *torch.autograd.grad(loss, leaves))]


def on_cpu(variant):
    score_mod, mask_mod, captured = variant("cpu")
    tensors = inputs("cpu")
    return with_gradients(*dense(*tensors, score_mod, mask_mod), [*tensors, *captured])


def on_device(variant, attend=flex.flex_attention, dtype=torch.float32):
    score_mod, mask_mod, captured = variant("tpu")
    mask = mask_mod and flex.create_block_mask(mask_mod, BATCH, HEADS, LENGTH, LENGTH, "tpu")
    tensors = inputs("tpu", dtype=dtype)
    wanted = flex.AuxRequest(lse=True)
    out, extras = attend(*tensors, score_mod, mask, enable_gqa=True, return_aux=wanted)
    return with_gradients(out, extras.lse, [*tensors, *captured])


def assert_match(actual, expected, tolerance=1e-4):
    for ours, theirs in zip(actual, expected, strict=True):
        scale = theirs.nan_to_num(neginf=0).abs().max()
        torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance * float(scale))


@pytest.mark.parametrize("variant", [causal, window, documents, alibi, soft_cap, empty_rows])
def test_values_and_gradients(variant):
    assert_match(on_device(variant), on_cpu(variant))


@pytest.mark.parametrize("variant", [documents, alibi])
def test_under_compile(variant):
    attend = torch.compile(flex.flex_attention, fullgraph=True)
    assert_match(on_device(variant, attend), on_cpu(variant))


def test_bfloat16_one_op_at_a_time():
    with torch.tpu.set_eager_mode("strict"):
        actual = on_device(window, dtype=torch.bfloat16)
    assert_match(actual, on_cpu(window), tolerance=2**-6)  # weights and results are rounded


def test_empty_blocks_are_skipped_and_a_new_mask_compiles_nothing():
    """NaN in a block that is computed and then masked would reach the result by way of 0 * NaN."""
    query, key, value = (x.detach() for x in inputs("cpu", HEADS))
    value[:, :, 256:] = math.nan

    def attend(block):
        indices = torch.tensor([block, 0, 0, 0, 0], dtype=torch.int32).expand(1, 1, 5, 5)
        counts = torch.ones(1, 1, 5, dtype=torch.int32)
        mask = flex.BlockMask.from_kv_blocks(counts, indices, seq_lengths=(LENGTH, LENGTH))
        tensors = (x.to("tpu") for x in (query, key, value))
        return flex.flex_attention(*tensors, block_mask=mask.to("tpu")).cpu()

    attend(0)
    torch.tpu.reset_stats()
    expected, _ = dense(query, key[:, :, 128:256], value[:, :, 128:256], None, None)
    torch.testing.assert_close(attend(1), expected)
    assert (torch.tpu.stats()["compiles"], torch.tpu.stats()["launches"]) == (0, 1)


@pytest.mark.libtpu
def test_a_training_step_is_one_program_that_compiles_for_a_tpu():
    mask = flex.create_block_mask(window("tpu")[1], None, None, LENGTH, LENGTH, "tpu")
    tensors = inputs("tpu", HEADS, torch.bfloat16)
    with torch.tpu.capture() as programs:
        flex.flex_attention(*tensors, soft_cap("tpu")[0], mask).sum().backward()
    (program,) = programs
    assert program.stablehlo().count("stablehlo.while") == 2
    assert program.compile_for("v6e-1").peak_bytes > 0


def test_splash_sdpa_with_a_window():
    actual = torch.tpu.ops.splash_sdpa(*inputs("tpu"), local_window_size=39, block_q=128)
    expected, _ = dense(*inputs("cpu"), *window("cpu")[:2])
    torch.testing.assert_close(actual.cpu(), expected)
