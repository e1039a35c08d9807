"""8-bit products and packed weights: their values, and the forms in which a TPU gets them."""

import math
import re

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from tests import posing
from tests.ops.test_nn_rules import check, seeded  # noqa: F401
from torch_tpu._startup import _platform

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def operand_types(programs, target="tpu7x-2"):
    """Of each dot."""
    lines = (line for program in programs for line in program.stablehlo(target).splitlines())
    return [
        tuple(re.findall(r"tensor<(?:\d+x)*(\w+)>", line)[:2])
        for line in lines
        if "dot_general" in line
    ]


def on_device(function, *tensors):
    """Gives the result, and the programs that made it."""
    moved = [each.to("tpu") for each in tensors]
    with torch.tpu.capture() as programs:
        return function(*moved).cpu(), programs


def codes(*shape, dtype=torch.int8):
    limits = torch.iinfo(dtype)
    return torch.randint(limits.min, limits.max + 1, shape, dtype=dtype)


# Products


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8], ids=str)
def test_int8_products_are_exact_and_stay_in_int8(dtype):
    left, right = codes(24, 2051, dtype=dtype), codes(2051, 8)
    left[0], right[:, 0] = torch.iinfo(dtype).max, 127  # a sum that float32 cannot hold
    result, programs = on_device(torch._int_mm, left, right)
    assert torch.equal(result, left.int() @ right.int())
    assert operand_types(programs) == [("i8", "i8")]


def by_first_form(left, right, *scales):
    return torch._scaled_mm(left, right, *scales, out_dtype=torch.float32)


def by_second_form(left, right, first, second):
    kinds = functional.ScalingType
    kind = kinds.RowWise if first.dim() else kinds.TensorWise
    return functional.scaled_mm(left, right, first, kind, second, kind, output_dtype=torch.float32)


@pytest.mark.needs("rewrites")
@pytest.mark.parametrize("multiply", [by_first_form, by_second_form])
@pytest.mark.parametrize("shapes", [((), ()), ((16, 1), (1, 32))], ids=["tensor", "rows"])
def test_scaled_products_stay_in_float8(multiply, shapes):
    left, right = torch.randn(16, 48).to(E5M2), torch.randn(32, 48).to(E4M3).T
    scales = [torch.rand(shape) for shape in shapes]
    result, programs = on_device(multiply, left, right, *scales)
    assert_close(result, left.float() @ right.float() * scales[0] * scales[1])
    assert operand_types(programs) == [("f8E5M2", "f8E4M3FN")]


@pytest.mark.needs("rewrites")
def test_a_padded_product_stays_in_float8():
    """A weight's gradient sums over the tokens, whose padding is masked."""

    def multiply(x, y, one):
        return by_first_form(x.to(E5M2).T, y.to(E4M3), one, one)

    for tokens in (48, 80, 112, 96):
        tensors = torch.randn(tokens, 16), torch.randn(tokens, 32), torch.ones(())
        result, programs = on_device(multiply, *tensors)
        assert_close(result, tensors[0].to(E5M2).float().T @ tensors[1].to(E4M3).float())
        assert operand_types(programs) == [("f8E5M2", "f8E4M3FN")]
    assert "128x32xf8E4M3FN" in programs[-1].stablehlo("tpu7x-2")


# Tables


@pytest.mark.needs("rewrites")
@pytest.mark.parametrize(
    ("size", "dtype", "gathers"),
    [
        (5, torch.int64, False),
        (16, torch.float32, False),
        (17, torch.bfloat16, False),
        (256, torch.float32, False),
        (200, torch.int8, False),
        (200, torch.float64, True),
        (257, torch.float32, True),
    ],
    ids=str,
)
def test_a_tpu_looks_up_a_short_table_without_a_gather(size, dtype, gathers):
    table = (torch.randn(size) * 40).to(dtype)
    if dtype.is_floating_point:
        table[:3] = torch.tensor([math.nan, -0.0, -math.inf])
    places = torch.randint(-size, size, (64, 65))
    result, programs = on_device(lambda table, places: table[places], table, places)
    assert_close(result, table[places], rtol=0, atol=0, equal_nan=True)
    assert torch.equal(result == 0, table[places] == 0)
    assert torch.equal(result[result == 0].signbit(), table[places][result == 0].signbit())
    assert any("stablehlo.gather" in each.stablehlo("v6e-1") for each in programs) == gathers


@pytest.mark.parametrize("right", [False, True])
def test_searching_among_a_bytes_borders(right):
    for length in (255, 129, 200, 131, 254, 256):
        borders = torch.randint(-99, 100, (length,)).float().sort().values
        x = torch.cat([torch.arange(-520, 520) / 4, torch.tensor([math.nan, math.inf, -math.inf])])
        check(lambda x, borders: torch.bucketize(x, borders, right=right), x, borders)


def decode(*arguments):
    import torch_tpu._adapters.bitsandbytes  # noqa: F401 (it defines the op)

    return torch.ops.torchtpu.decode_blocks(*arguments)


@pytest.mark.parametrize(("bits", "shape"), [(4, (64, 128)), (4, (3, 43)), (8, (300,)), (8, (0,))])
def test_decoding_blocks(bits, shape):
    count, block = math.prod(shape), 64
    packed = codes(-(-count * bits // 8), dtype=torch.uint8)
    table, scales = torch.randn(1 << bits), torch.rand(-(-count // block))
    places = torch.stack([packed >> 4, packed & 15], 1).flatten() if bits == 4 else packed
    expected = table[places[:count].long()] * scales.repeat_interleave(block)[:count]
    result, _ = on_device(
        lambda *tensors: decode(*tensors, bits, block, shape, torch.bfloat16), packed, table, scales
    )
    assert torch.equal(result, expected.bfloat16().view(shape))


def test_decoding_refuses_too_few_codes_or_scales():
    packed, table = codes(64, dtype=torch.uint8).to("tpu"), torch.ones(16, device="tpu")
    for scales, count in (table[:1], 128), (table, 129):
        with pytest.raises(RuntimeError, match="are too few"):
            decode(packed, table, scales, 4, 64, [count], torch.float32)


# Weights stay packed between the passes


def through_layers(x, *weights):
    for weight in weights:
        x = functional.linear(x, weight.to(x.dtype) / 1024).tanh()
    return x


@pytest.mark.parametrize("dtype", [torch.int8, E4M3], ids=str)
def test_gradients_through_packed_weights(dtype):
    weights = [codes(128, 128).to(dtype) for _ in range(2)]
    x = torch.randn(4, 128, requires_grad=True)
    check(through_layers, x, *weights, weights[0], rtol=1e-4, atol=1e-4)


def unpackings_for_a_tpu():
    weights = [codes(64, 64).to("tpu") for _ in range(3)]
    x = torch.randn(4, 64).to("tpu").requires_grad_()
    with torch.tpu.full_compiles(), torch.tpu.capture() as programs:
        through_layers(x, *weights).sum().backward()
        x.grad.cpu()
    (program,) = programs
    return len(re.findall(r"convert.*\(tensor<64x64xi8>\)", program.stablehlo("v6e-1")))


@pytest.mark.needs("recompute")
def test_the_backward_pass_unpacks_its_own_weights(disable):
    assert unpackings_for_a_tpu() == 6
    disable("recompute")
    assert unpackings_for_a_tpu() == 3


TEMPORARIES = """
import torch
from torch.utils.checkpoint import checkpoint

def layer(x, weight):
    return torch.nn.functional.linear(x, weight.float() / 1024).tanh()

weights = [torch.randint(-127, 128, (512, 512), dtype=torch.int8).to("tpu") for _ in range(16)]
x = torch.randn(4, 512).to("tpu").requires_grad_()
for apply in (layer, lambda *inputs: checkpoint(layer, *inputs, use_reentrant=False)):
    torch.tpu.synchronize()
    torch.tpu.empty_cache()
    free, y = torch.tpu.mem_get_info()[0], x
    with torch.tpu.full_compiles():
        for weight in weights:
            y = apply(y, weight)
        y.sum().backward()
        x.grad.cpu()
    print((free - torch.tpu.mem_get_info()[0]) / (4 * 512 * 512))
"""


@pytest.mark.slow
@pytest.mark.not_posed
@pytest.mark.needs("recompute")
def test_a_step_holds_few_unpacked_weights_at_once(run_script):
    """The strict plugin counts the compiled program's temporaries."""
    ended = run_script(
        TEMPORARIES,
        TORCH_TPU_PLUGIN=posing.STRICT_PLUGIN,
        STRICT_PLUGIN_INNER=_platform.cpu_plugin(),
    )
    layers = [float(line) for line in ended.stdout.split()]
    assert len(layers) == 2 and all(0.5 < held < 5 for held in layers)
