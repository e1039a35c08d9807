"""What PyTorch's op database leaves unchecked in the rules of neural-network layers."""

import copy
import functools
import math

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_tpu._startup import _versions

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def with_gradients(function, arguments, device):
    """The results, then the gradients of a weighted sum of the first."""
    function = copy.deepcopy(function).to(device) if isinstance(function, nn.Module) else function
    arguments = tree_map_only(
        torch.Tensor, lambda x: x.detach().to(device).requires_grad_(x.requires_grad), arguments
    )
    results = [x for x in tree_leaves(function(*arguments)) if x is not None]
    if not results[0].requires_grad:
        return results
    leaves = [x for x in tree_leaves(arguments) if getattr(x, "requires_grad", False)]
    leaves += function.parameters() if isinstance(function, nn.Module) else []
    weights = torch.arange(results[0].numel()).remainder(5).view(results[0].shape)
    return results + list(torch.autograd.grad(results[0], leaves, weights.to(results[0])))


def check(function, *arguments, **options):
    expected = with_gradients(function, arguments, "cpu")
    actual = with_gradients(function, arguments, "tpu")
    torch.testing.assert_close(actual, expected, check_device=False, equal_nan=True, **options)


def whole(*shape, dtype=torch.float32):
    """Small whole numbers, whose products and sums are exact and whose maxima tie."""
    return torch.randint(-3, 4, shape).to(dtype).requires_grad_(dtype.is_floating_point)


def real(*shape):
    return torch.randn(shape, requires_grad=True)


def with_non_finite(x):
    flat = x.detach().flatten().clone()
    flat[3::17], flat[4::17], flat[-flat.numel() // 4 :] = math.nan, math.nan, -math.inf
    return flat.view(x.shape).requires_grad_()


def compiles_of(compute):
    torch.tpu.synchronize()
    before = torch.tpu.stats()["compiles"]
    compute().cpu()
    return torch.tpu.stats()["compiles"] - before


def test_a_zero_beta_hides_nan():
    check(functools.partial(torch.addmm, beta=0), torch.full((3,), math.nan), *whole(2, 3, 3))


def test_a_half_product_takes_its_bias_before_rounding():
    left = torch.tensor([[256.0, 1.0]], dtype=torch.bfloat16, device="tpu")
    result = torch.addmm(left.new_tensor([-256.0]), left, left.new_ones(2, 1))
    assert result.item() == 1


def test_out_dtype_keeps_the_float32_sum():
    left = torch.tensor([[256.0, 1.0]], dtype=torch.bfloat16, device="tpu")
    assert torch.mm(left, left.new_ones(2, 1), out_dtype=torch.float32).item() == 257


def test_new_scalars_compile_nothing():
    x, mean, variance = (torch.ones(shape, device="tpu") for shape in [(4, 4), 4, 4])

    def step(number):
        y = torch.addmm(x, x, x, alpha=number, beta=number)
        return functional.batch_norm(y, mean, variance, training=True, momentum=number)

    compiles_of(lambda: step(0.5))
    assert compiles_of(lambda: step(0.25)) == 0


def test_quantised_products():
    weight = whole(16, 32, dtype=torch.int8)
    check(torch._int_mm, whole(24, 32, dtype=torch.int8) * 40, weight.t() * 40)
    check(torch._weight_int8pack_mm, whole(5, 32).detach(), weight, torch.rand(16))


@pytest.mark.parametrize("ends", [(8, 8, 400, 600), (0, 152, 160, 600)])
def test_grouped_products(ends):
    offsets = torch.tensor(ends, dtype=torch.int32)
    check(torch._grouped_mm, whole(600, 8), whole(4, 8, 12), offsets)
    check(torch._grouped_mm, whole(4, 8, 12).detach(), whole(12, 600).detach(), offsets)


def test_grouped_offsets_stay_on_the_device():
    left, right = torch.ones(32, 8, device="tpu"), torch.ones(2, 8, 8, device="tpu")

    def product(*ends):
        return torch._grouped_mm(left, right, torch.tensor(ends, dtype=torch.int32).to("tpu"))

    compiles_of(lambda: product(8, 32))
    assert compiles_of(lambda: product(20, 32)) == 0


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.Conv2d(4, 6, 3, stride=2, padding=3, groups=2),
        lambda: nn.ConvTranspose2d(4, 6, 3, stride=2, output_padding=2, dilation=3, groups=2),
        lambda: nn.BatchNorm2d(4),
        lambda: nn.GroupNorm(2, 4),
        lambda: nn.MaxPool2d(2),
        lambda: nn.AvgPool2d(3, 2),
        lambda: nn.Upsample(scale_factor=2),
    ],
)
def test_channels_last_is_kept(layer):
    x = real(2, 5, 6, 4).permute(0, 3, 1, 2)
    module = layer()
    check(module, x, atol=1e-4, rtol=1e-4)
    assert module.to("tpu")(x.to("tpu")).is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("function", [functional.conv2d, functional.conv_transpose2d])
@pytest.mark.parametrize("kernel", [(4, 1, 3, 2), (4, 1, 4, 4)])
def test_depthwise_convolution(function, kernel):
    settings = {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2), "groups": 4}
    check(functools.partial(function, **settings), whole(2, 4, 8, 7), whole(*kernel))


def test_a_large_pool_with_overlapping_windows():
    check(nn.MaxPool2d(3, 2, 1), whole(4, 16, 32, 32))


def test_conv_tbc():
    check(torch.conv_tbc, whole(7, 2, 3), whole(3, 3, 4), whole(4), 1)


@pytest.mark.parametrize(
    "layer", [nn.LayerNorm(64), nn.GroupNorm(2, 4), nn.BatchNorm1d(4)], ids=lambda x: type(x)
)
def test_a_large_mean_costs_the_variance_no_digits(layer):
    x = torch.randn(2, 4, 64) + 3000
    expected = copy.deepcopy(layer).double()(x.double())
    actual = copy.deepcopy(layer).to("tpu")(x.to("tpu"))
    torch.testing.assert_close(actual.cpu().double(), expected, atol=5e-3, rtol=0)


@pytest.mark.parametrize(
    "layer", [nn.LayerNorm(8), nn.GroupNorm(2, 4), nn.BatchNorm1d(4)], ids=lambda x: type(x)
)
def test_half_inputs_with_float32_parameters(layer):
    x = torch.randn(3, 4, 8).bfloat16().requires_grad_()
    # The CPU sums the gradients of these parameters in bfloat16.
    check(layer, x, atol=0.1, rtol=0.02)


@pytest.mark.parametrize("dim", [0, 2])
def test_weight_norm(dim):
    v = real(3, 4, 5)
    check(torch._weight_norm, v, torch.norm_except_dim(v, 2, dim) * 2, dim)


def test_a_row_of_nothing_but_masked_scores_gives_zeros():
    scores = torch.tensor([[-math.inf, -math.inf], [0, -math.inf], [math.nan, -math.inf]])
    check(aten._safe_softmax, scores, 1)


def test_other_classes_do_not_reach_a_loss():
    scores = torch.tensor([[-1, -math.inf], [math.nan, math.nan]], requires_grad=True)
    check(functional.nll_loss, scores, torch.tensor([0, -100]))


@pytest.mark.parametrize(
    ("error", "function", "target"),
    [
        (IndexError, functional.nll_loss, [0, 3]),
        (IndexError, functional.nll_loss, [0, 2**32]),
        (IndexError, functional.nll_loss, [-1, 0]),
        (RuntimeError, functional.multi_margin_loss, [0, 3]),
        (RuntimeError, functional.multilabel_margin_loss, [[0, 3, -1], [0, 0, 0]]),
        (RuntimeError, functional.binary_cross_entropy, [[0.0, 1.5, 0.0], [0.0, 0.0, 0.0]]),
    ],
)
@pytest.mark.parametrize("device", ["cpu", "tpu"])
def test_a_bad_target_raises(device, error, function, target):
    with pytest.raises(error, match=r"[Tt]arget"):
        function(torch.rand(2, 3).to(device), torch.tensor(target).to(device)).item()


@pytest.mark.parametrize("zero_infinity", [False, True])
def test_ctc_with_empty_repeated_and_impossible_targets(zero_infinity):
    def loss(scores, targets):
        lengths = [6, 4, 2, 0], [3, 0, 2, 0]
        return functional.ctc_loss(scores, targets, *lengths, 0, "none", zero_infinity)

    check(loss, real(6, 4, 5).log_softmax(2), torch.tensor([1, 1, 2, 3, 3]))


@pytest.mark.parametrize(
    "pool",
    [
        nn.MaxPool2d(2, return_indices=True),
        nn.MaxPool2d(3, 2, 1, ceil_mode=True, return_indices=True),
        nn.MaxPool2d(2, 3, dilation=2, return_indices=True),
        nn.MaxPool2d(7, 1, 3, return_indices=True),
        nn.AdaptiveMaxPool2d((4, 3), return_indices=True),
    ],
    ids=str,
)
def test_maxima_with_ties_and_non_finite_values(pool):
    check(pool, with_non_finite(whole(2, 2, 9, 8)))


@pytest.mark.parametrize(
    "layer",
    [
        nn.AdaptiveAvgPool2d((4, 3)),
        nn.Upsample((13, 5)),
        nn.Upsample((13, 5), mode="bilinear"),
        nn.ReflectionPad2d((2, -1, 0, 3)),
    ],
    ids=str,
)
def test_a_nan_stays_local(layer):
    check(layer, with_non_finite(real(2, 2, 9, 8)))


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("antialias", [False, True])
def test_bytes_are_resized_exactly(mode, antialias):
    resize = functools.partial(functional.interpolate, size=(7, 31), mode=mode, antialias=antialias)
    check(resize, torch.randint(256, (1, 3, 20, 17), dtype=torch.uint8))


@pytest.mark.parametrize("scales", [(1.1, 1.1), (1.1, 1.5)])
@pytest.mark.parametrize("antialias", [False, True])
def test_a_scale_that_keeps_a_size(scales, antialias):
    settings = {"scale_factor": scales, "mode": "bicubic", "antialias": antialias}
    resize = functools.partial(functional.interpolate, **settings)
    check(resize, real(1, 2, 5, 5), atol=1e-4, rtol=1e-5)


def test_a_stride_far_past_the_end():
    check(nn.MaxPool2d(2, 2**31 - 1), whole(1, 2, 4, 4))


@pytest.mark.skipif(not _versions.HAS_LANCZOS, reason="this PyTorch has no Lanczos resizing")
def test_lanczos():
    check(aten._upsample_lanczos2d_aa, real(1, 2, 20, 7), [9, 11], False, atol=1e-4, rtol=1e-5)


def test_fold():
    check(nn.Fold((5, 6), (2, 3), dilation=(2, 1), padding=1, stride=(1, 2)), whole(2, 12, 15))


PADDING = torch.tensor([[0, 0, 0, 1, 1], [0, 0, 0, 0, 1], [0, 1, 1, 1, 1]]).bool()
CAUSAL = torch.ones(5, 5).triu(1).bool()


@pytest.mark.parametrize(
    "masks", [(None, None), (CAUSAL, None), (None, PADDING), (None, PADDING.roll(1, 1))]
)
@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.filterwarnings("ignore:.*nested.tensor")
@torch.no_grad()
def test_encoder_in_inference(masks, norm_first):
    layer = nn.TransformerEncoderLayer(
        8, 2, 16, activation="gelu", batch_first=True, norm_first=norm_first
    )
    check(nn.TransformerEncoder(layer, 2, nn.LayerNorm(8)).eval(), torch.randn(3, 5, 8), *masks)


@pytest.mark.parametrize("masks", [(None, None), (PADDING, None), (PADDING, CAUSAL)])
@torch.no_grad()
def test_self_attention_in_inference(masks):
    attention = nn.MultiheadAttention(8, 2, batch_first=True).eval()

    def attend(x, padding, mask):
        return attention.to(x.device)(x, x, x, key_padding_mask=padding, attn_mask=mask)

    check(attend, torch.randn(3, 5, 8), *masks)


@pytest.mark.parametrize("key_heads", [4, 2])
@pytest.mark.parametrize("mask_shape", [None, (5, 7), (2, 1, 1, 7), (1, 4, 5, 7)])
def test_half_attention_is_one_op_with_half_products(key_heads, mask_shape):
    def attend(*arguments):
        return functional.scaled_dot_product_attention(
            *arguments, is_causal=mask_shape is None, enable_gqa=True
        )

    query = real(2, 5, 4, 8).bfloat16().transpose(1, 2)
    key, value = real(2, 2, key_heads, 7, 8).bfloat16()
    mask = mask_shape and torch.rand(mask_shape) > 0.7  # hides every key from some queries
    with torch.tpu.capture() as programs:
        # Sums of terms that were each rounded to bfloat16 may cancel.
        check(attend, query, key, value, mask, atol=0.05, rtol=0.02)
    lines = [line for program in programs for line in program.stablehlo("v6e-1").splitlines()]
    products = [line for line in lines if "dot_general" in line]
    assert products
    assert all(line.count("xbf16>") == 2 for line in products)
