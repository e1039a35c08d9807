"""Rules that PyTorch's op database never reaches: quantised training and weights, ragged rows, and
the ops behind the CPU's own kernels."""

import copy
import itertools
import math

import pytest
import torch
from torch.ao import quantization
from torch.nn import functional
from torch.testing import assert_close

from tests.ops.test_nn_rules import check, real, seeded, whole  # noqa: F401
from torch_tpu._startup import _versions

aten = torch.ops.aten


@pytest.mark.parametrize(
    ("op", "input_shape", "weight_shape", "settings"),
    [
        (aten.thnn_conv2d, (2, 3, 7, 6), (4, 3, 3, 2), ([2, 1], [1, 0])),
        (aten.slow_conv3d, (2, 3, 4, 5, 4), (4, 3, 2, 3, 2), ([1, 2, 1], [1, 0, 1])),
        (aten.slow_conv_dilated2d, (2, 3, 7, 6), (4, 3, 3, 2), ([2, 1], [1, 0], [2, 1])),
        (aten.slow_conv_dilated3d, (1, 2, 5, 4, 4), (4, 2, 2, 2, 2), ([1] * 3, [1] * 3, [2] * 3)),
        (aten.slow_conv_transpose2d, (2, 3, 4, 3), (3, 4, 3, 2), ([2, 2], [1, 0], [1, 0], [1, 2])),
        (aten.slow_conv_transpose3d, (1, 3, 2, 3, 2), (3, 4, 2, 2, 3), ([2, 1, 2],)),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_convolutions_by_the_name_of_a_cpu_kernel(op, input_shape, weight_shape, settings):
    def convolve(x, weight, bias):
        return op(x, weight, weight_shape[2:], bias, *settings)

    check(convolve, whole(*input_shape), whole(*weight_shape), whole(4))


@pytest.mark.parametrize("dim", [1, -1])
def test_gradient_of_a_masked_softmax(dim):
    mask = torch.rand(2, 3, 4, 4) < 0.4
    mask[:, 0], mask[..., 0] = False, False
    check(lambda x, mask: torch._masked_softmax(x, mask, dim, 2), real(2, 3, 4, 4), mask)


def test_splitting_into_heads():
    check(torch._transform_bias_rescale_qkv, torch.randn(2, 5, 36), torch.randn(36), 4)


def test_cholesky_helper():
    factor = torch.rand(2, 3, 3).triu() + torch.eye(3)
    check(aten._cholesky_solve_helper, torch.randn(2, 3, 2), factor, True)


@pytest.mark.skipif(not _versions.HAS_CHUNKED_LOSSES, reason="this PyTorch has no chunked losses")
def test_chunked_loss_of_bfloat16_logits_is_taken_in_float32():
    def loss(x, weight, target):
        options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=2)
        return functional.linear_cross_entropy(x, weight, target, options=options)

    # The first class is so likely that its share rounds to one in bfloat16.
    x = torch.eye(4, dtype=torch.bfloat16)[[0, 0, 0]].requires_grad_()
    weight = (8 * torch.eye(4, dtype=torch.bfloat16)).requires_grad_()
    check(loss, x, weight, torch.zeros(3, dtype=torch.int64))


# Quantisation-aware training

OBSERVERS = {
    "affine": {},
    "symmetric": {"dtype": torch.qint8, "qscheme": torch.per_tensor_symmetric, "quant_min": -128},
    "channels": {"observer": quantization.MovingAveragePerChannelMinMaxObserver},
    "symmetric channels": {
        "observer": quantization.MovingAveragePerChannelMinMaxObserver,
        "dtype": torch.qint8,
        "qscheme": torch.per_channel_symmetric,
        "quant_min": -128,
    },
}


def make_observer(name):
    options = OBSERVERS[name]
    return quantization.FusedMovingAvgObsFakeQuantize(
        **options, quant_max=options.get("quant_min", 0) + 255, averaging_constant=0.25
    )


@pytest.mark.parametrize("name", OBSERVERS)
def test_an_observer_follows_its_inputs_and_its_switches(name, mode):
    rows = torch.randn(6, 6, 2, 5)
    rows[:, 1], rows[:, 2], rows[:, 3] = rows[:, 1].abs(), -rows[:, 2].abs(), 0
    rows[:, 4] *= 1e-4
    rows[0, 5] = torch.linspace(-1, 1, 5)
    switches = [(1, 1), (1, 0), (1, 1), (0, 1), (0, 0), (1, 1)]

    def run(device):
        observer, seen = make_observer(name).to(device), []
        for step, (x, (observes, quantizes)) in enumerate(zip(rows, switches, strict=True)):
            observer.enable_observer(observes)
            observer.enable_fake_quant(quantizes)
            x = (x * (step + 1)).to(device).requires_grad_()
            y = observer(x)
            seen += [y, *torch.autograd.grad(y.sum(), x), copy.deepcopy(observer.state_dict())]
        return seen

    assert_close(run("tpu"), run("cpu"), check_device=False)


def test_an_observer_reads_nothing():
    observer = make_observer("channels").to("tpu")
    x = torch.randn(3, 4).to("tpu")
    with torch.tpu.set_eager_mode("fused"), torch.tpu.capture() as programs:
        y = observer(observer(x))
    assert len(programs) == 1
    assert_close(y, x, rtol=0, atol=0.05)


# Weights of four bits


def pack_as_cuda_does(codes, tiles):
    rows, columns = codes.shape
    words = torch.zeros(rows // 8, columns // (16 * tiles), 32, tiles // 2, dtype=torch.int64)
    for place in itertools.product(*map(range, words.shape)):
        tile, block, thread, run = place
        first = 16 * tiles * block + 32 * run + 2 * (thread % 4)
        picked = codes[8 * tile + thread // 4, first + torch.tensor([0, 8, 16, 24, 1, 9, 17, 25])]
        words[place] = (picked << torch.arange(0, 32, 4)).sum()
    return words.to(torch.int32)


@pytest.mark.parametrize(
    ("tiles", "group", "dtype"), [(2, 32, torch.float32), (8, 64, torch.bfloat16)]
)
def test_products_with_weights_of_four_bits(tiles, group, dtype):
    codes = torch.randint(16, (16, 256))
    x = whole(3, 256, dtype=dtype).detach()
    grids = (whole(256 // group, 16, 2).detach() / 4).to(dtype)
    pairs = (codes[:, ::2] << 4 | codes[:, 1::2]).to(torch.uint8)
    packed = torch._convert_weight_to_int4pack(pairs.to("tpu"), tiles)
    assert torch.equal(packed.cpu(), pack_as_cuda_does(codes, tiles))

    on_cpu = torch._convert_weight_to_int4pack_for_cpu(codes.int(), tiles)
    expected = torch._weight_int4pack_mm_for_cpu(x, on_cpu, group, grids)
    assert_close(
        torch._weight_int4pack_mm(x.to("tpu"), packed, group, grids.to("tpu")).cpu(), expected
    )
    with pytest.raises(RuntimeError, match="A has 128 columns, but B has 256"):
        torch._weight_int4pack_mm(x[:, :128].to("tpu"), packed, group, grids.to("tpu"))


# Float8

FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]


@pytest.mark.parametrize("dtype", FLOAT8, ids=str)
def test_float8_rounds_as_on_the_cpu(dtype):
    every = torch.arange(256, dtype=torch.uint8).view(dtype)
    values = every.float().sort().values
    halfway = (values[1:] + values[:-1]) / 2
    beyond = torch.finfo(dtype).max * torch.tensor([1.01, 1.1, 2, -2, math.inf])
    x = torch.cat([values, halfway, halfway * 1.001, halfway * 0.999, beyond])
    check(lambda x: x.float(), every, rtol=0, atol=0)
    check(lambda x: x.to(dtype).float(), x, rtol=0, atol=0)
    check(lambda x: x.to(dtype).float(), x.bfloat16(), rtol=0, atol=0)


def float8(*shape):
    return whole(*shape).detach().to(torch.float8_e4m3fn)


@pytest.mark.parametrize("scale_shapes", [((), ()), ((16, 1), (1, 32))], ids=["tensor", "rows"])
def test_scaled_products(scale_shapes):
    left, right = float8(16, 48), float8(32, 48).t()
    scales = [torch.rand(shape) for shape in scale_shapes]
    on_device = [each.to("tpu") for each in (left, right, *scales)]
    expected = left.float() @ right.float() * scales[0] * scales[1]
    assert_close(torch._scaled_mm(*on_device, out_dtype=torch.float32).cpu(), expected)


@pytest.mark.parametrize("ranks", [(2, 3), (3, 2), (2, 2), (3, 3)], ids=str)
def test_scaled_grouped_products(ranks):
    rows, depth, columns = (48, 48, 48)
    left, right = float8(*[3, rows, depth][-ranks[0] :]), float8(*[3, depth, columns][-ranks[1] :])
    ends = [16, 16, 48]
    cuts = [slice(*pair) for pair in itertools.pairwise([0, *ends])]
    a, b = 2.0 ** whole(2, 3, 48).detach()
    x, y = left.float(), right.float()
    if ranks == (2, 3):
        scales = a[0], b
        expected = torch.cat([x[c] @ y[i] * a[0, c, None] * b[i] for i, c in enumerate(cuts)])
    elif ranks == (3, 2):
        scales = a, b[0]
        parts = [x[i] @ y[:, c] * a[i, :, None] * b[0, c] for i, c in enumerate(cuts)]
        expected = torch.cat(parts, 1)
    elif ranks == (2, 2):
        scales = a.flatten(), b.flatten()
        expected = torch.stack([x[:, c] @ y[c] for c in cuts]) * a[:, :, None] * b[:, None]
    else:
        scales = a, b
        expected = x @ y * a[:, :, None] * b[:, None]
    offsets = None if ranks == (3, 3) else torch.tensor(ends, dtype=torch.int32, device="tpu")
    left, right, a, b = (each.to("tpu") for each in (left, right, *scales))
    by_rows = functional.ScalingType.RowWise
    results = [
        torch._scaled_grouped_mm(left, right, a, b, offsets),
        functional.scaled_grouped_mm(left, right, a, by_rows, b, by_rows, offs=offsets),
    ]
    assert_close(results, [expected.bfloat16()] * 2, check_device=False)


# Ragged rows


@pytest.mark.parametrize("out_int32", [False, True])
@pytest.mark.parametrize("rows", [[], [1, 1, 1, 4, 5], [0, 6]], ids=str)
def test_compressing_and_expanding_row_indices(rows, out_int32):
    def both_ways(rows, columns):
        offsets = torch._convert_indices_from_coo_to_csr(rows, 7, out_int32=out_int32)
        expand = torch._convert_indices_from_csr_to_coo
        return offsets, expand(offsets, columns), expand(offsets, columns, transpose=True)

    check(both_ways, torch.tensor(rows, dtype=torch.int64), torch.arange(len(rows)) * 2)


@pytest.mark.parametrize("longest", [2, 5])
def test_padding_jagged_rows(longest):
    def pad(values, offsets):
        return aten._jagged_to_padded_dense_forward(values, [offsets], [longest], -math.inf)

    check(pad, torch.randn(7, 3), torch.tensor([0, 0, 4, 4, 6, 7]))


@pytest.mark.parametrize("total", [None, 7])
def test_unpadding_jagged_rows(total):
    def unpad(padded, offsets):
        return aten._padded_dense_to_jagged_forward(padded, [offsets], total)

    check(unpad, torch.randn(5, 4, 3), torch.tensor([0, 0, 4, 4, 6, 7]))
    with pytest.raises(RuntimeError, match="offsets must rise"):
        unpad(torch.ones(2, 4, device="tpu"), torch.tensor([0, 6, 7], device="tpu")).cpu()


def test_jagged_nested_tensors():
    def program(values, offsets, weight):
        x = torch.nested.nested_tensor_from_jagged(values, offsets, max_seqlen=4)
        x = functional.linear(x, weight).relu() + 1
        return x.to_padded_tensor(0.0), x.softmax(1).values(), x.sum(1), x.unbind()

    check(program, real(7, 3), torch.tensor([0, 4, 6, 7]), real(5, 3))
