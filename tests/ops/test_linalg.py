"""Linear algebra and Fourier transforms, where PyTorch's small and kindly samples do not reach."""

import pytest
import torch
from torch import linalg
from torch.testing import assert_close

# Past the size at which the blocked routines take over.
LARGE = 70


def noise(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(shape[-1]))


def positive_definite(*shape, dtype=torch.float64):
    x = noise(*shape, shape[-1], dtype=dtype)
    return x @ x.mH + torch.eye(shape[-1])


def compare(compute, *inputs):
    actual = compute(*(x.to("tpu") for x in inputs))
    assert_close([x.cpu() for x in actual], list(compute(*inputs)), equal_nan=True)


def awkward(size, dtype):
    """A batch whose members converge at different speeds, if care is not taken never."""
    plain, identity = noise(size, size, dtype=dtype), torch.eye(size, dtype=dtype)
    unitary, grades = linalg.qr(plain).Q, torch.logspace(0, -12, size)
    singular = [0 * plain, torch.ones_like(plain), plain[:, :2] @ plain[:2]]
    repeated = [identity, unitary, unitary @ unitary.mH, identity.roll(1, 0)]
    scaled = [plain * 1e30, plain * 1e-30, grades[:, None] * plain * grades]
    defective = identity.roll(1, 1).triu()
    return torch.stack([plain, plain - plain.mH, defective, *singular, *repeated, *scaled])


def precise(results):
    return [x.cpu().to(torch.complex128) for x in results]


def assert_small(residuals, matrices=None):
    """Within 30 roundings of single precision, relative to each matrix's norm."""
    scales = 1 if matrices is None else linalg.matrix_norm(precise([matrices])[0], 2)
    assert (residuals.abs().flatten(1).amax(1) <= 30 * torch.finfo().eps * scales).all()


def assert_orthonormal(columns):
    assert_small(columns.mH @ columns - torch.eye(columns.shape[-1]))


SINGLE = pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)


@SINGLE
def test_svd_of_awkward_matrices(dtype):
    x = awkward(13, dtype)[:, :9]
    left, values, right = precise(linalg.svd(x.to("tpu")))
    assert_small(left * values[:, None] @ right[:, :9] - x, x)
    assert_small(values - linalg.svdvals(*precise([x])), x)
    assert_orthonormal(left)
    assert_orthonormal(right)


@SINGLE
def test_eigh_of_awkward_matrices(dtype):
    x = awkward(13, dtype)
    x = x + x.mH
    values, vectors = precise(linalg.eigh((x.triu() + 7 * x.tril(-1)).to("tpu"), "U"))
    assert_small(vectors * values[:, None] @ vectors.mH - x, x)
    assert_small(values - linalg.eigvalsh(*precise([x])), x)
    assert_orthonormal(vectors)


@SINGLE
def test_eig_of_awkward_matrices(dtype):
    x = awkward(9, dtype)
    values, vectors = precise(linalg.eig(x.to("tpu")))
    assert_small(precise([x])[0] @ vectors - vectors * values[:, None], x)
    assert_small(values.sum(1, keepdim=True) - x.diagonal(0, 1, 2).sum(1, keepdim=True), x)
    assert_small(vectors.norm(dim=1) - 1)
    if not dtype.is_complex:
        opens = values.imag[:, :-1] > 0
        assert opens.any() and torch.equal(values[:, :-1][opens], values[:, 1:][opens].conj())
        assert not vectors.mT[values.imag == 0].imag.any()


def test_the_roots_of_a_badly_scaled_polynomial():
    roots = torch.tensor([1e-2, 1, 1e2, 1e4, 1e6], dtype=torch.float64)
    companion = torch.eye(5).roll(1, 0)
    companion[0] = linalg.solve(torch.vander(roots), roots**5)
    found = linalg.eigvals(companion.to("tpu")).cpu()
    assert_close(found.real.sort().values, roots.float(), rtol=1e-4, atol=0)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_large_factors_are_those_of_the_cpu(dtype):
    def compute(x, positive):
        upper = linalg.cholesky(positive, upper=True)
        from_right = linalg.solve_triangular(upper + x.tril(-1), x, upper=True, left=False)
        return upper, from_right, linalg.inv(x), *linalg.lu_factor(x), *torch.geqrf(x)

    compare(compute, noise(2, LARGE, LARGE, dtype=dtype), positive_definite(2, LARGE, dtype=dtype))


@pytest.mark.parametrize("size", [5, LARGE])
def test_cholesky_tells_where_it_failed(size):
    x = positive_definite(4, size)
    x[1, 2, 2], x[2, -1, -1], x[3, 0, 0] = -1, float("nan"), 0
    lower, info = linalg.cholesky_ex(x.to("tpu"))
    assert info.tolist() == [0, 3, size, 1]
    assert_close(lower[0].cpu(), linalg.cholesky(x[0]))


def test_singular_matrices_have_the_factors_and_info_of_the_cpu():
    x = torch.tensor([[[1.0, 2, 3], [2, 4, 6], [1, 0, 1]], [[0, 1, 2], [0, 2, 1], [0, 4, 4]]])
    compare(lambda x: (*linalg.lu_factor_ex(x), linalg.det(x), *linalg.slogdet(x)), x)


@pytest.mark.parametrize(
    ("dtype", "hermitian"),
    [(torch.float64, False), (torch.complex128, False), (torch.complex128, True)],
)
def test_indefinite_systems_with_double_pivots(dtype, hermitian):
    def compute(x, right_side):
        factors, pivots = linalg.ldl_factor(x, hermitian=hermitian)
        return factors, pivots, linalg.ldl_solve(factors, pivots, right_side, hermitian=hermitian)

    x = noise(8, 9, 9, dtype=dtype)
    x = x + (x.mH if hermitian else x.mT)
    x[0].fill_diagonal_(0)
    assert (linalg.ldl_factor(x, hermitian=hermitian).pivots < 0).any()
    compare(compute, x, noise(8, 9, 2, dtype=dtype))


def test_least_squares_of_deficient_rank():
    x = noise(2, 6, 2) @ noise(2, 2, 4)
    compare(lambda x, y: linalg.lstsq(x, y, driver="gelsd"), x, noise(2, 6, 3))


def test_each_exponential_is_scaled_by_itself():
    x = noise(4, 4)
    batch = torch.stack([0 * x, 1e-9 * x, x, 20 * x, 1e3 * (x - x.T), float("nan") * x])
    compare(lambda x: [linalg.matrix_exp(x)], batch)


FAILURES = {
    "cholesky": (lambda x: linalg.cholesky(-x), "not positive-definite"),
    "inv": (linalg.inv, "singular"),
    "solve": (lambda x: linalg.solve(x, x), "singular"),
    "inv_ex": (lambda x: linalg.inv_ex(x, check_errors=True).inverse, "singular"),
    "svd": (lambda x: linalg.svdvals(x * float("nan")), "non-finite"),
}


@pytest.mark.parametrize("name", FAILURES)
def test_a_failure_is_raised_at_the_call(name):
    compute, message = FAILURES[name]
    for device in "cpu", "tpu":
        with pytest.raises(linalg.LinAlgError, match=message):
            compute(torch.ones(2, 2).to(device))


def test_pivots_out_of_range_are_refused():
    x, pivots = torch.eye(2).to("tpu"), torch.tensor([3, 2], dtype=torch.int32).to("tpu")
    with pytest.raises(RuntimeError, match="pivots must be between"):
        linalg.lu_solve(x, pivots, x).cpu()


def test_transforms_over_many_axes_and_of_spectra_that_no_real_signal_has():
    def compute(x):
        shuffled = torch.fft.ifftn(x, dim=(3, 0, 4, 1), norm="forward")
        return shuffled, torch.fft.rfftn(x.real), torch.fft.irfftn(x), torch.fft.irfft(x, 5, 2)

    compare(compute, noise(2, 3, 4, 2, 5, dtype=torch.complex128))


def test_a_program_does_not_grow_with_the_matrix(set_bounds):
    set_bounds("off")

    def lines(size):
        x = torch.eye(size).to("tpu")
        with torch.tpu.capture() as programs:
            kept = linalg.inv(x), linalg.svdvals(x)
        assert_close(kept[0].cpu(), torch.eye(size))
        return sum(program.stablehlo().count("\n") for program in programs)

    assert lines(8) == lines(48)
