"""Linear algebra and Fourier transforms, where PyTorch's small and kindly samples do not reach."""

import pytest
import torch
from torch import linalg
from torch.testing import assert_close

from torch_tpu import export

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


@pytest.mark.parametrize("shape", [(LARGE, 101), (101, LARGE)], ids=str)
def test_large_factors_of_oblong_matrices(shape):
    def compute(x, other):
        packed, scales = torch.geqrf(x)
        products = [torch.ormqr(packed, scales, other, transpose=flag) for flag in (False, True)]
        return *linalg.lu_factor(x), packed, scales, *products, linalg.qr(x, "complete").Q

    compare(compute, noise(*shape), noise(shape[0], 3))


def test_large_factors_of_singular_matrices_and_of_nan():
    x = noise(4, LARGE, LARGE)
    x[0], x[1, :, 40], x[2, -1, -1] = 0, 0, float("nan")
    x[3] = torch.eye(LARGE).roll(5, 0)
    compare(lambda x: (*linalg.lu_factor_ex(x), *torch.geqrf(x)), x)


@pytest.mark.slow
def test_factors_that_take_several_stages():
    compare(lambda x: (*linalg.lu_factor(x), *torch.geqrf(x)), noise(530, 530))
    compare(lambda x: [linalg.cholesky(x)], positive_definite(270))
    compare(lambda *qr: [linalg.householder_product(*qr)], *torch.geqrf(noise(1300, 1295)))


def hard_spectra(size, dtype):
    """Adds tight clusters, and values spread over many decades, to the awkward matrices."""
    places, unitary = torch.arange(size), linalg.qr(noise(size, size, dtype=dtype)).Q
    links = torch.where(places[1:] % 11 == 0, 1e-6, 1)
    glued = (places % 11 - 5).abs().diag() + links.diag(1)
    spread = [unitary * values @ unitary.mH for values in (places % 2, 0.5**places)]
    return torch.cat([awkward(size, dtype), torch.stack([glued.to(dtype), *spread])])


def errors_of(x, left, values, right, exact):
    """The residual, the loss of orthogonality and the error of the values, for each matrix."""
    x, left, values, right = precise([x, left, values, right])
    norms = exact.abs().amax(1).clamp(min=1e-300)
    losses = [(q.mH @ q - torch.eye(q.shape[-1])).abs().amax((1, 2)) for q in (left, right.mH)]
    residuals = (left * values[:, None] @ right - x).abs().amax((1, 2))
    return torch.stack([residuals / norms, *losses, (values - exact).abs().amax(1) / norms])


def eigh_errors(x, device):
    values, vectors = linalg.eigh((x + x.mH).to(device))
    return errors_of(x + x.mH, vectors, values, vectors.mH, linalg.eigvalsh(*precise([x + x.mH])))


def svd_errors(x, device):
    factors = linalg.svd(x.to(device), full_matrices=False)
    return errors_of(x, *factors, linalg.svdvals(*precise([x])))


def assert_as_accurate_as_the_cpu(errors, x):
    assert (errors(x, "tpu").amax(1) <= 5 * errors(x, "cpu").amax(1)).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("errors", "dtype", "rows"),
    [(eigh_errors, torch.complex128, 45), (svd_errors, torch.complex64, 37)],
)
def test_spectra_by_way_of_a_band(errors, dtype, rows):
    assert_as_accurate_as_the_cpu(errors, hard_spectra(45, dtype)[:, :rows])


@pytest.mark.long
def test_a_band_that_takes_several_stages():
    assert_as_accurate_as_the_cpu(svd_errors, noise(1, 530, 530, dtype=torch.float32))


def test_large_diagonals_keep_their_values_and_an_infinity_stays_in_its_matrix():
    lines = [torch.logspace(0, -30, 40), torch.arange(40.0) // 2 - 9, torch.zeros(40)]
    x = torch.stack([*lines, torch.ones(40)]).diag_embed()
    x[3, 2, 2] = float("inf")
    values, singular = linalg.eigvalsh(x.to("tpu")).cpu(), linalg.svdvals(x.to("tpu")).cpu()
    assert torch.equal(values[:3], torch.stack(lines).sort().values)
    assert torch.equal(singular[:3], torch.stack(lines).abs().sort(descending=True).values)
    assert values[3].isnan().all() and singular[3].isnan().all()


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

    assert lines(8) == lines(24)


def test_a_blocked_program_hardly_grows_and_keeps_full_precision(disable):
    disable("rewrites")  # the CPU's faster forms come and go with each product's size

    class Factor(torch.nn.Module):
        def forward(self, x):
            return *linalg.lu_factor_ex(x), *linalg.cholesky_ex(x), *linalg.svd(x), *linalg.eigh(x)

    def text(size):
        return export.export(torch.export.export(Factor(), (torch.empty(size, size),))).stablehlo()

    with_highest = text(4096)
    torch.set_float32_matmul_precision("medium")
    try:
        with_medium = text(8192)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert with_medium.count("\n") < 1.05 * with_highest.count("\n")
    products = [line for line in with_medium.splitlines() if "dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)
