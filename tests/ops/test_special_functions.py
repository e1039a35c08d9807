"""Special functions against arbitrary precision, since the CPU has errors of its own in float64."""

import mpmath
import pytest
import torch
from torch import special

POSITIVE = [1e-20, 1e-3, 0.4, 1, 1.99, 2.01, 2.1, 3, 5.2, 5.3, 7.99, 8.01, 12, 29, 31, 80]
REAL = [-x for x in POSITIVE] + [0] + POSITIVE
SHARES = [1e-37, 1e-20, 1e-7, 0.01, 0.099, 0.101, 0.4, 0.5, 0.8, 0.95, 0.99999]
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])


@pytest.fixture(autouse=True)
def many_digits():
    with mpmath.workdps(60):
        yield


def check(function, reference, points, dtype, *, epsilons, floor=0):
    """Errors are relative to the result, or to `floor` for a function that crosses zero."""
    points = torch.tensor(points, dtype=dtype).view(len(points), -1)
    expected = [float(reference(*map(mpmath.mpf, point))) for point in points.tolist()]
    actual = function(*points.t().to("tpu")).cpu()
    bound = epsilons * torch.finfo(dtype).eps
    torch.testing.assert_close(
        actual,
        torch.tensor(expected, dtype=dtype),
        rtol=bound,
        atol=max(bound * floor, torch.finfo(dtype).tiny),
    )


WAVES = {
    "bessel_j0": (lambda x: mpmath.besselj(0, x), REAL),
    "bessel_j1": (lambda x: mpmath.besselj(1, x), REAL),
    "bessel_y0": (lambda x: mpmath.bessely(0, x), POSITIVE),
    "bessel_y1": (lambda x: mpmath.bessely(1, x), POSITIVE),
    "airy_ai": (
        mpmath.airyai,
        [x for x in REAL if x > -20],
    ),  # Beyond, the phase magnifies rounding.
}
MONOTONE = {
    "i0": (lambda x: mpmath.besseli(0, x), REAL),
    "i1": (lambda x: mpmath.besseli(1, x), REAL),
    "i0e": (lambda x: mpmath.besseli(0, x) / mpmath.exp(abs(x)), [*REAL, 1e6]),
    "i1e": (lambda x: mpmath.besseli(1, x) / mpmath.exp(abs(x)), [*REAL, 1e6]),
    "modified_bessel_k0": (lambda x: mpmath.besselk(0, x), POSITIVE),
    "scaled_modified_bessel_k1": (lambda x: mpmath.besselk(1, x) * mpmath.exp(x), POSITIVE),
    "erfcx": (lambda x: mpmath.erfc(x) * mpmath.exp(x * x), [-3, -1, 0, *POSITIVE, 1e6]),
    "log_ndtr": (lambda x: mpmath.log(mpmath.ncdf(x)), [-1e6, *REAL[:-8]]),
    "erfinv": (mpmath.erfinv, [-0.9997, *SHARES]),
    "ndtri": (lambda p: mpmath.erfinv(2 * p - 1) * mpmath.sqrt(2), SHARES),
}


@DTYPES
@pytest.mark.parametrize("name", WAVES | MONOTONE)
def test_function_of_one_argument(name, dtype):
    reference, points = (WAVES | MONOTONE)[name]
    check(getattr(special, name), reference, points, dtype, epsilons=24, floor=name in WAVES)


@DTYPES
def test_hurwitz_zeta_on_both_sides_of_zero(dtype):
    def zeta(x, q):
        count = max(0, int(mpmath.ceil(-q)))
        return sum((q + k) ** -x for k in range(count)) + mpmath.zeta(x, q + count)

    points = [(1.5, 0.01), (3, 1e4), (2, -0.25), (3, -40.25), (4, -1000.5), (1e20, 1)]
    check(special.zeta, zeta, points, dtype, epsilons=24)


def upper_share(a, x):
    return mpmath.gammainc(a, x, regularized=True)


GAMMA_POINTS = [
    (a, a * ratio) for a in (1e-3, 0.3, 1, 4, 11, 30) for ratio in (0.01, 0.5, 1, 1.2, 3)
] + [(1e-3, 0.9), (1e-3, 5), (0.3, 20), (1e4, 9900), (1e4, 10150)]


@DTYPES
def test_incomplete_gamma(dtype):
    check(special.gammaincc, upper_share, GAMMA_POINTS, dtype, epsilons=64, floor=1)
    check(special.gammainc, lambda a, x: 1 - upper_share(a, x), GAMMA_POINTS, dtype, epsilons=256)


def test_gradient_of_a_gamma_sample():
    def rate(a, x):
        density = x ** (a - 1) * mpmath.exp(-x) / mpmath.gamma(a)
        return mpmath.diff(lambda shape: upper_share(shape, x), a) / density

    check(torch._standard_gamma_grad, rate, GAMMA_POINTS[:-2], torch.float32, epsilons=128)


def test_gradient_of_a_dirichlet_sample():
    def rate(x, alpha, total):
        beta = total - alpha
        density = x ** (alpha - 1) * (1 - x) ** (beta - 1) / mpmath.beta(alpha, beta)
        shift = mpmath.diff(lambda a: mpmath.betainc(a, beta, 0, x, regularized=True), alpha)
        return -shift / density / (1 - x)

    shapes = [(0.05, 0.1), (0.5, 1), (0.1, 20), (2, 5), (19.5, 20), (30, 50)]
    points = [(x, *shape) for shape in shapes for x in (1e-4, 0.09, 0.5, 0.8)]
    check(torch._dirichlet_grad, rate, points, torch.float32, epsilons=1024)
