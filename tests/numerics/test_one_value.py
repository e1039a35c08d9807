"""Each op's result is rounded as PyTorch rounds it, however the compiler fuses it."""

import pytest
import torch
import torch.nn.functional as F

pytestmark = pytest.mark.filterwarnings("ignore:a loop keeps compiling")

INF, NAN = torch.inf, torch.nan


def on_both(function, *inputs):
    return function(*(x.to("tpu") for x in inputs)).cpu(), function(*inputs)


def ones(x):
    return torch.ones_like(x)


# A function and its inputs, for each rewrite of XLA's. All would be far off, not just by a digit.
REWRITES = {
    "a / b / c": (lambda a, b: a / b / b * 1e20, [1e30], [1e25]),
    "a / (b / c)": (lambda a, b: a / (b / a), [1e30], [1e25]),
    "through a view": (lambda a, b: (a / b).view(1, 1).t() / b * 1e20, [1e30], [1e25]),
    "through an identity": (lambda a, b: a / b * ones(a) / b * 1e20, [1e30], [1e25]),
    "mask * a": (lambda a, m: a * m, [NAN, INF, 1.0], [False, False, True]),
    "mask @ a": (lambda a, m: m.float() @ a, [NAN, INF, 1.0], [False, False, True]),
    "exp * exp": (lambda a, b: a.exp() * b.exp(), [100.0], [-99.0 - 9]),
    "exp / exp": (lambda a, b: a.exp() / b.exp(), [100.0], [99.0]),
    "log(exp)": (lambda a: a.exp().log(), [100.0, -200.0]),
    "log(pow)": (lambda a: (a**2.5).log(), [-2.0, 1e30]),
    "pow(exp)": (lambda a: a.exp() ** 0.1, [100.0]),
    "sqrt(a * a)": (lambda a: (a * a).sqrt(), [1e30, -1e30]),
    "(a + 1) + -1": (lambda a: (a + ones(a) - ones(a)) * 1e10, [1e-10, 1e-9]),
    "-0 + 0": (lambda a: 1 / (a + torch.zeros_like(a)), [-0.0, -0.0]),
    "a * b - c": (lambda a, b: a * a - b, [1e10 + 1024], [1.00000020e20]),
    "a * b overflows": (lambda a, b: a * 2 - b, [3e38], [3e38]),
    "sum(a * b)": (lambda a, b: (a * b).sum(), [1.1e10, 1.1e10], [1.3e10, -1.3e10]),
    "z * conj(z)": (lambda z: (z * z.conj()).imag, [1.1e10 + 1.3e10j] * 32),
    "a + scatter": (
        lambda a, places: (
            a + torch.zeros_like(a).index_add(0, places, torch.ones_like(places) + 0.0) - a
        ),
        [2.0**25, 0],
        [0] * 64,
    ),
}


@pytest.mark.parametrize("name", REWRITES)
def test_ops_are_not_merged(name):
    function, *inputs = REWRITES[name]
    ours, right = on_both(function, *map(torch.tensor, inputs))
    torch.testing.assert_close(ours, right, equal_nan=True)


@pytest.mark.parametrize("rows", [4, 1100])
@pytest.mark.not_posed  # the CPU's compiler needs a rewrite for this that a TPU's text lacks
def test_a_row_that_is_masked_and_then_scaled(rows):
    scores, labels = torch.randn(rows, 64), torch.arange(rows) % 40
    scores[0] = scores[:, 40:] = torch.finfo().min
    torch.testing.assert_close(*on_both(lambda x: (x * 0.1).softmax(-1), scores))
    torch.testing.assert_close(*on_both(lambda x, y: F.cross_entropy(x * 0.1, y), scores, labels))


@pytest.mark.parametrize("rows", [500, 10_000])
def test_the_least_element_less_itself_is_zero(rows):
    functions = [
        *(lambda x: x * 255, lambda x: x.lerp(x * x, 0.3), lambda x: x.addcmul(x, x, value=3)),
        *(F.gelu, F.silu, F.softplus, torch.sinh, torch.erfc, torch.asinh, torch.expm1, torch.atan),
    ]
    x = torch.randn(rows, 7).to("tpu")
    lows = [((y := function(x)) - y.amin(1, keepdim=True)).amin(1) for function in functions]
    assert [int(low.cpu().count_nonzero()) for low in lows] == [0] * len(functions)


def test_normalising_an_empty_row_has_a_finite_gradient():
    def gradient(x, mask):
        weights = x.requires_grad_().exp() * mask
        shares = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return torch.autograd.grad(shares, x, x.detach())[0]

    torch.testing.assert_close(*on_both(gradient, torch.randn(3, 5), torch.ones(3, 5).tril(-1)))


@pytest.mark.parametrize("rows", [37, 33_001])
@pytest.mark.not_posed  # the CPU's compiler needs a rewrite for this that a TPU's text lacks
def test_rsqrt_has_one_last_digit_in_every_loop(rows):
    ours, right = on_both(torch.rsqrt, torch.rand(rows, 2) * 100)
    x = torch.rand(rows, 2).to("tpu") * 100
    assert torch.equal(x.rsqrt().cpu(), x.t().contiguous().rsqrt().t().cpu())
    torch.testing.assert_close(ours, right, rtol=2**-23, atol=0)


def test_a_mean_divides(mode):
    ours, right = on_both(lambda x: x.mean(1), torch.arange(3000.0).view(-1, 3) ** 2 % 1000)
    assert torch.equal(ours, right)


def test_gelu_of_a_very_negative_number_is_zero():
    ours, _ = on_both(F.gelu, -torch.logspace(1, 30, 70_000))
    assert not ours.any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.not_posed  # the CPU's compiler needs a rewrite for this that a TPU's text lacks
def test_log1p_has_all_its_digits(dtype):
    tiny = torch.logspace(-30, 0, 500, dtype=dtype)
    x = torch.cat([tiny, -tiny, 1 / tiny, torch.linspace(-1, 1, 500), torch.tensor([-2, INF, NAN])])
    ours, right = on_both(torch.log1p, x)
    torch.testing.assert_close(ours, right, rtol=3 * torch.finfo(dtype).eps, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "product",
    [
        lambda x: x[0].dot(x[1]),
        lambda x: x[0] @ x.t().contiguous(),
        lambda x: x.view(2, 2, -1) @ x.view(2, 2, -1).mT,
        lambda x: torch.vdot(x[0] * (1 + 1j), x[1] * (1 + 1j)).real,
    ],
    ids=["dot", "vector by matrix", "batch", "complex"],
)
@pytest.mark.not_posed  # the CPU's compiler needs a rewrite for this that a TPU's text lacks
def test_a_long_product_keeps_its_digits(product):
    x = torch.rand(4, 2_000_003)
    torch.testing.assert_close(product(x.to("tpu")).cpu(), product(x.double()).float())


@pytest.mark.parametrize("name", ["e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz"])
def test_float8_rounds_once(name):
    dtype = getattr(torch, f"float8_{name}")
    # Every midpoint is a multiple of 2**19, as bits. These are they and their neighbours.
    bits = (torch.arange(-(2**12), 2**12)[:, None] << 19) + torch.tensor([-1, 0, 1])
    x = bits.int().view(torch.float32)
    ours, right = on_both(lambda x: x.to(dtype), x[~x.isnan()])
    torch.testing.assert_close(ours.float(), right.float(), rtol=0, atol=0, equal_nan=True)
