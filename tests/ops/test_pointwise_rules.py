"""Elementwise ops and activations, where PyTorch's own samples do not reach."""

import math

import pytest
import torch
import torch.nn.functional as F

SIZES = [0.0, 1e-20, 0.1, 0.5, 1, 1.5, 2.5, 3, 6, 25.5, 100, math.inf]
EDGES = torch.tensor([*SIZES, *(-size for size in SIZES), math.nan])


def compare(functions, *inputs, **tolerances):
    """Everything is recorded before anything is read, so that it is one program."""

    def run(device):
        return {name: f(*(x.to(device) for x in inputs)) for name, f in functions.items()}

    actual, expected = run("tpu"), run("cpu")
    torch.testing.assert_close(actual, expected, check_device=False, equal_nan=True, **tolerances)


def named(module, names):
    return {name: getattr(module, name) for name in names.split()}


def with_gradient(function):
    def run(x):
        x = x.detach().requires_grad_()
        y = function(x)
        return y.detach(), *torch.autograd.grad(y, x, torch.ones_like(y))

    return run


def test_unary_edge_values():
    functions = named(torch, "sign angle trunc frac round exp2 log2 log10 frexp nan_to_num digamma")
    functions |= named(torch.special, "entr erfcx log_ndtr ndtri i0e modified_bessel_k1 sinc")
    compare(functions, EDGES)


def test_activations_and_gradients_at_their_corners():
    names = "relu relu6 hardshrink softshrink hardsigmoid hardswish leaky_relu selu softplus "
    functions = named(F, names + "logsigmoid silu mish tanh")
    functions["gelu"] = lambda x: F.gelu(x, approximate="tanh")
    compare({name: with_gradient(f) for name, f in functions.items()}, EDGES)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_binary_edge_values(dtype):
    names = "floor_divide remainder fmod pow hypot copysign nextafter logaddexp logaddexp2 xlogy "
    functions = named(torch, names + "heaviside maximum fmin")
    functions["trunc"] = lambda x, y: x.div(y, rounding_mode="trunc")
    compare(functions, *torch.cartesian_prod(EDGES, EDGES).t().contiguous().to(dtype))


def test_zeros_keep_their_signs():
    functions = named(torch, "neg trunc round ceil sign")
    functions |= {"floor_divide": lambda x: x // 200, "copysign": lambda x: x.abs().copysign(x)}
    compare(
        {n: lambda x, f=f: f(x).signbit() for n, f in functions.items()}, EDGES[EDGES.isfinite()]
    )


@pytest.mark.parametrize("dtype", [torch.int64, torch.int8, torch.uint8])
def test_integer_edge_values(dtype):
    values = torch.tensor([1, -1, 2, -2, 3, -7, 8, 63, 64, 65, 127]).to(dtype)
    names = "floor_divide remainder fmod pow gcd bitwise_left_shift bitwise_right_shift"
    compare(named(torch, names), *torch.cartesian_prod(values, values).t())


def test_powers_of_the_base_have_whole_logarithms():
    exponents = torch.arange(-30.0, 31)
    assert torch.equal(exponents.exp2().to("tpu").log2().cpu(), exponents)
    assert torch.equal(exponents.to("tpu").exp2().cpu(), exponents.exp2())
    assert torch.equal((10 ** exponents[30:41]).to("tpu").log10().cpu(), exponents[30:41])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_types_round_scalars_where_the_cpu_does(dtype):
    functions = {
        "add": lambda x: x + 0.3,
        "rsub": lambda x: 0.3 - x,
        "mul": lambda x: x * 0.3,
        "mul by tensor": lambda x: x * torch.tensor(0.3, device=x.device),
        "div": lambda x: x / 0.3,
        "compare": lambda x: x <= 0.3,
        "lerp": lambda x: x.lerp(-x, 0.3),
        "chain": lambda x: (x * x + x) * x,
    }
    compare(functions, torch.linspace(-4, 4, 1024).to(dtype), rtol=0, atol=0)


def test_new_scalars_compile_nothing():
    x = torch.linspace(0.1, 2, 8)

    def compute(x, s):
        parts = [x + s, s - x, x * s, x / s, x % s, x // s, x**s, s**x, x.add(x, alpha=s)]
        parts += [x.clamp(-s, s), x.masked_fill(x > s, s), x.lerp(-x, s), x.addcdiv(x, x, value=s)]
        parts += [F.leaky_relu(-x, s), F.softplus(x, s), (x * 99).long() // int(s * 20)]
        return torch.stack(parts).cpu()

    compute(x.to("tpu"), 0.15)
    compiles = torch.tpu.stats()["compiles"]
    for s in (0.35, 0.75, 1.25):
        torch.testing.assert_close(compute(x.to("tpu"), s), compute(x, s))
    assert torch.tpu.stats()["compiles"] == compiles


@pytest.mark.parametrize("divide", [torch.floor_divide, torch.remainder, torch.fmod])
def test_integer_division_by_zero_raises(divide, mode):
    x = torch.tensor([4, 0], device="tpu")
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        divide(x, 0)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        divide(x, x).cpu()
    assert divide(x[:0], 0).tolist() == []


@pytest.mark.filterwarnings("ignore:Use of masked_fill_ on expanded")
def test_masked_fill_through_an_expanded_tensor():
    def fill(x, mask):
        base = x.clone()
        base.expand(2, 3).masked_fill_(mask, 9)
        return base

    compare({"fill": fill}, torch.zeros(3), torch.eye(2, 3, dtype=torch.bool))


def test_fake_quantization_and_its_gradients():
    def learnt(function, *axis):
        def run(x, scale, zero_point):
            count = 3 if axis else 1
            inputs = [t.detach().requires_grad_() for t in (x, scale[:count], zero_point[:count])]
            y = function(*inputs, *axis, -8, 7, 0.5)
            return y.detach(), *torch.autograd.grad(y, inputs, x.cos())

        return run

    per_tensor, per_channel = (
        torch.fake_quantize_per_tensor_affine,
        torch.fake_quantize_per_channel_affine,
    )
    functions = {
        "numbers": lambda x, s, z: with_gradient(lambda x: per_tensor(x, 0.3, 2, -8, 7))(x),
        "tensors": lambda x, s, z: per_tensor(x, s[:1], z[:1].int(), -8, 7),
        "channels": lambda x, s, z: per_channel(x, s, z.int(), 1, -8, 7),
        "float zero points": lambda x, s, z: per_channel(x, s, z, 1, -8, 7),
        "learnt": learnt(torch._fake_quantize_learnable_per_tensor_affine),
        "learnt channels": learnt(torch._fake_quantize_learnable_per_channel_affine, 1),
    }
    x = 2 * torch.randn(4, 3, 5, generator=torch.Generator().manual_seed(0))
    compare(functions, x, torch.tensor([0.3, 0.1, 1]), torch.tensor([1.2, -3, 0.4]))
