/* Factorisations by unitary transforms: QR, eigenvalues, singular values, and least squares. */
#include <string.h>
#include <strings.h>

#include "ops/lib/elimination.h"
#include "ops/lib/matrix_args.h"
#include "ops/lib/reducing.h"
#include "ops/lib/reflectors.h"
#include "ops/lib/schur.h"
#include "ops/lib/spectra.h"

/* ---- QR ---- */

static void lower_geqrf(Op *op) {
  Arg *self = arg(op, "self");
  check_matrix(op, self);
  Dims batch = batch_of(self);
  Qr qr = factor_qr(op->b, load_stack(op, self, batch));
  result_column_major(op, qr.packed, batch);
  result_vectors(op, qr.scales, batch);
}

static void lower_qr(Op *op) {
  Builder *b = op->b;
  Arg *matrix = arg(op, "A");
  check_matrix(op, matrix);
  const char *mode = string_arg(op, "mode", "reduced");
  bool is_complete = !strcmp(mode, "complete"), wants_q = strcmp(mode, "r") != 0;
  REQUIRE(op, is_complete || !wants_q || !strcmp(mode, "reduced"),
          "qr received unrecognized mode '%s' but expected one of 'reduced' (default), 'r', or "
          "'complete'",
          mode);
  Dims batch = batch_of(matrix);
  Qr qr = factor_qr(b, load_stack(op, matrix, batch));
  int64_t inner = is_complete ? row_count(b, qr.packed) : diagonal_length(b, qr.packed);
  if (wants_q)
    result_column_major(op, q_of(b, qr, inner), batch);
  else
    result_omitted(op, matrix->dtype);
  result_column_major(op, r_of(b, qr, inner), batch);
}

static void check_reflectors(Op *op, const Arg *packed, const Arg *scales) {
  check_matrix(op, packed);
  check_same_dtype(op, packed, scales);
  REQUIRE(op, scales->shape.count == packed->shape.count - 1,
          "%s: Expected tau to have one dimension less than input, but got tau.ndim equal to %d "
          "and input.ndim is equal to %d",
          function_name(op), scales->shape.count, packed->shape.count);
  Arg columns = as_columns(scales);
  REQUIRE(op, dims_equal(batch_of(&columns), batch_of(packed)),
          "%s: Expected batch dimensions of tau to be equal to input.shape[:-2], but got %s",
          function_name(op), dims_text(batch_of(&columns)).text);
}

static Qr load_qr(Op *op, Arg *packed, Arg *scales) {
  check_reflectors(op, packed, scales);
  return (Qr){load_stack(op, packed, batch_of(packed)), load_columns(op, scales, batch_of(packed))};
}

static void lower_householder_product(Op *op) {
  Builder *b = op->b;
  Arg *input = arg(op, "input");
  Qr qr = load_qr(op, input, arg(op, "tau"));
  int64_t columns = column_count(b, qr.packed);
  REQUIRE(op, row_count(b, qr.packed) >= columns,
          "%s: input.shape[-2] must be greater than or equal to input.shape[-1]",
          function_name(op));
  REQUIRE(op, columns >= row_count(b, qr.scales),
          "%s: input.shape[-1] must be greater than or equal to tau.shape[-1]", function_name(op));
  result_column_major(op, q_of(b, qr, columns), batch_of(input));
}

static void lower_ormqr(Op *op) {
  Builder *b = op->b;
  Arg *self = arg(op, "self"), *other = arg(op, "input3");
  bool is_left = bool_arg(op, "left", true), is_adjoint = bool_arg(op, "transpose", false);
  Dims batch = batch_of(self);
  Qr qr = load_qr(op, self, arg(op, "input2"));
  check_matrix(op, other);
  check_same_dtype(op, self, other);
  REQUIRE(op, dims_equal(batch_of(other), batch),
          "torch.ormqr: Expected batch dimensions of other to be equal to input.shape[:-2], but "
          "got %s",
          dims_text(batch_of(other)).text);
  Value x = load_stack(op, other, batch);
  if (!is_left) x = adjoint_of(b, x);
  REQUIRE(op, row_count(b, x) == row_count(b, qr.packed),
          "torch.ormqr: other.shape[%d] must be equal to input.shape[-2]", is_left ? -2 : -1);
  REQUIRE(op, row_count(b, qr.scales) == diagonal_length(b, qr.packed),
          "torch.ormqr: tau.shape[-1] must be equal to min(other.shape[%d], input.shape[-1])",
          is_left ? -2 : -1);
  x = multiply_by_q(b, qr, x, is_adjoint == is_left);
  result_column_major(op, is_left ? x : adjoint_of(b, x), batch);
}

/* ---- Eigenvalues and singular values ---- */

static void refuse_nans(Op *op, Value x) {
  require_on_device(op, ir_eq(op->b, x, x), TT_LINALG_ERROR,
                    "The algorithm failed to converge because the input matrix contained "
                    "non-finite values.");
}

static void lower_eigh(Op *op) {
  Builder *b = op->b;
  Arg *matrix = arg(op, "A");
  check_square(op, matrix);
  const char *triangle = string_arg(op, "UPLO", "L");
  REQUIRE(op, strlen(triangle) == 1 && strchr("LlUu", *triangle),
          "Expected UPLO argument to be 'L' or 'U', but got %s", triangle);
  Dims batch = batch_of(matrix);
  Value x = load_stack(op, matrix, batch);
  x = hermitian_from_lower(b, strchr("Uu", *triangle) ? adjoint_of(b, x) : x);
  refuse_nans(op, x);
  bool wants_vectors = bool_arg(op, "compute_v", true);
  Value has_failed;
  Eigen eigen = hermitian_eigen(b, x, wants_vectors, &has_failed);
  require_success(op, has_failed, function_name(op));
  result_vectors(op, eigen.values, batch);
  if (wants_vectors)
    result_column_major(op, eigen.vectors, batch);
  else
    result_omitted(op, matrix->dtype);
}

enum { VALUES_ONLY, WITH_VECTORS };

static void lower_eig(Op *op) {
  Builder *b = op->b;
  Arg *self = arg(op, "self");
  check_square(op, self);
  Dims batch = batch_of(self);
  Value x = load_stack(op, self, batch);
  Value nothing = ir_convert(b, x, dtype_complex(dtype_real(self->dtype)));
  Eigen eigen = {diagonal_of(b, nothing), nothing};
  if (numel_of(b, x)) {
    Value is_finite = ir_is_finite(b, ir_abs(b, x)), has_failed;
    require_on_device(op, is_finite, TT_RUNTIME_ERROR,
                      "input tensor should not contain infs or NaNs.");
    eigen = general_eigen(b, keep_where(b, is_finite, x), op->rule->variant == WITH_VECTORS,
                          &has_failed);
    require_success(op, has_failed, function_name(op));
  }
  result_vectors(op, eigen.values, batch);
  if (op->rule->variant == WITH_VECTORS) result_column_major(op, eigen.vectors, batch);
}

static Svd checked_svd(Op *op, Value x, SvdVectors vectors) {
  refuse_nans(op, x);
  Value has_failed;
  Svd svd = factor_svd(op->b, x, vectors, &has_failed);
  require_success(op, has_failed, "linalg.svd");
  return svd;
}

static void lower_svd(Op *op) {
  Arg *matrix = arg(op, "A");
  check_matrix(op, matrix);
  REQUIRE(op, !is_given(arg(op, "driver")),
          "torch.linalg.svd: keyword argument `driver=` is only supported on CUDA inputs with "
          "cuSOLVER backend.");
  SvdVectors vectors = bool_arg(op, "full_matrices", false) ? SVD_FULL : SVD_REDUCED;
  if (!bool_arg(op, "compute_uv", true)) vectors = SVD_NO_VECTORS;
  Dims batch = batch_of(matrix);
  Value x = load_stack(op, matrix, batch);
  Svd svd = checked_svd(op, x, vectors);
  if (vectors == SVD_NO_VECTORS) {
    result_omitted(op, matrix->dtype);
    result_vectors(op, svd.values, batch);
    result_omitted(op, matrix->dtype);
    return;
  }
  result_column_major(op, svd.left, batch);
  result_vectors(op, svd.values, batch);
  result_column_major(op, adjoint_of(op->b, svd.right), batch);
}

/* ---- Least squares ---- */

/* The solution has the common batch shape; the rest, which `gels` leaves out, the matrix's. */
typedef struct Fit {
  Value solution, rank, singular_values;
} Fit;

static Fit fit_full_rank(Op *op, Value x, Value right_side) {
  Builder *b = op->b;
  int64_t size = diagonal_length(b, x), unknowns = column_count(b, x);
  int64_t count = column_count(b, right_side);
  bool is_tall = size == unknowns;
  Qr qr = factor_qr(b, is_tall ? x : adjoint_of(b, x));
  Value r = r_of(b, qr, size), solution;
  if (is_tall) {
    Value projected = resized(b, multiply_by_q(b, qr, right_side, true), size, count);
    solution = solve_triangular(b, r, projected, UPPER_TRIANGLE);
  } else {
    Value halfway = solve_triangular(b, adjoint_of(b, r), right_side, LOWER_TRIANGLE);
    solution = multiply_by_q(b, qr, resized(b, halfway, unknowns, count), false);
  }
  /* LAPACK answers a matrix of zeros with zeros, and refuses any other that is singular. */
  Value is_used = ir_reduce_keepdim(b, PRIM_OR, differs_from(b, x, 0), DIMS(ROW_AXIS, COLUMN_AXIS));
  require_success(op, keep_where(b, is_used, first_zero_on_diagonal(b, r)), function_name(op));
  return (Fit){keep_where(b, is_used, solution)};
}

static Fit fit_any_rank(Op *op, Arg *matrix, Value right_side, Dims batch) {
  Builder *b = op->b;
  Dims own = batch_of(matrix);
  Value x = load_stack(op, matrix, own);
  double epsilon = dtype_epsilon(matrix->dtype);
  double longer = fmax((double)row_count(b, x), (double)column_count(b, x));
  double cutoff = fixed_arg(op, "rcond", epsilon * longer);
  Svd svd = checked_svd(op, x, SVD_REDUCED);
  Value largest = ir_reduce_keepdim(b, PRIM_MAX, svd.values, DIMS(ROW_AXIS));
  Value is_kept = ir_gt(b, svd.values, times(b, largest, cutoff < 0 ? epsilon / 2 : cutoff));
  Value inverse = keep_where(b, is_kept, divided_by(b, adjoint_of(b, svd.left), svd.values));
  Value shares = ir_matmul_exact(b, broadcast_stack(b, inverse, own, batch), right_side);
  return (Fit){ir_matmul_exact(b, broadcast_stack(b, svd.right, own, batch), shares),
               ir_convert(b, count_true(b, is_kept, DIMS(ROW_AXIS)), TT_I64), svd.values};
}

/* There are residuals only if every system is overdetermined and has full rank. */
static bool has_residuals(Op *op, Value x, Fit fit) {
  Builder *b = op->b;
  int64_t unknowns = column_count(b, x);
  if (row_count(b, x) <= unknowns) return false;
  return !fit.rank || !read_back(op, any_of(b, is_below(b, fit.rank, (double)unknowns)));
}

static void check_fit(Op *op, const Arg *matrix, const Arg *right_side, const char *driver) {
  check_matrix(op, matrix);
  REQUIRE(op, right_side->shape.count >= 1,
          "torch.linalg.lstsq: other must have at least 1 dimension.");
  check_same_dtype(op, matrix, right_side);
  int extra = matrix->shape.count - right_side->shape.count;
  REQUIRE(op, extra == 0 || extra == 1,
          "torch.linalg.lstsq: input.dim() must be greater or equal to other.dim() and "
          "(input.dim() - other.dim()) <= 1");
  REQUIRE(op,
          !strcasecmp(driver, "gels") || !strcasecmp(driver, "gelsy") ||
              !strcasecmp(driver, "gelsd") || !strcasecmp(driver, "gelss"),
          "torch.linalg.lstsq: parameter `driver` should be one of (gels, gelsy, gelsd, gelss)");
}

/* The drivers that reveal the rank all go by singular values here. */
static void lower_lstsq(Op *op) {
  Builder *b = op->b;
  Arg *matrix = arg(op, "self"), *other = arg(op, "b");
  const char *driver = string_arg(op, "driver", "gelsy");
  check_fit(op, matrix, other, driver);
  bool has_vectors = holds_vectors(matrix, other), is_terse = !strcasecmp(driver, "gelsy");
  Arg columns = has_vectors ? as_columns(other) : *other;
  Dims own = batch_of(matrix), batch = common_batch(op, matrix, &columns);
  Value x = load_stack(op, matrix, batch);
  Value right_side = (has_vectors ? load_columns : load_stack)(op, other, batch);
  REQUIRE(op, row_count(b, x) == row_count(b, right_side),
          "torch.linalg.lstsq: input.size(-2) should match other.size(%d)", has_vectors ? -1 : -2);
  ignore_args(op, "rcond");
  Fit fit = strcasecmp(driver, "gels") ? fit_any_rank(op, matrix, right_side, batch)
                                       : fit_full_rank(op, x, right_side);
  bool wants_residuals = !is_terse && has_residuals(op, x, fit);
  Value misses = ir_sub(b, ir_matmul_exact(b, x, fit.solution), right_side);
  (has_vectors ? result_vectors : result_column_major)(op, fit.solution, batch);
  if (wants_residuals)
    result_vectors(op, transpose_of(b, column_sums(b, squared_modulus(b, misses))), batch);
  else
    result_omitted(op, dtype_real(matrix->dtype));
  if (fit.rank)
    result_numbers(op, fit.rank, own);
  else
    result_omitted(op, TT_I64);
  if (fit.singular_values && !is_terse)
    result_vectors(op, fit.singular_values, own);
  else
    result_omitted(op, dtype_real(matrix->dtype));
}

const Rule orthogonal_rules[] = {
    {"geqrf", lower_geqrf, .data = "torch.geqrf"},
    {"linalg_qr", lower_qr, .data = "linalg.qr"},
    {"linalg_householder_product", lower_householder_product,
     .data = "torch.linalg.householder_product"},
    {"ormqr", lower_ormqr, .data = "torch.ormqr"},
    {"_linalg_eigh", lower_eigh, .data = "linalg.eigh"},
    {"linalg_eig", lower_eig, WITH_VECTORS, "linalg.eig"},
    {"linalg_eigvals", lower_eig, VALUES_ONLY, "linalg.eigvals"},
    {"_linalg_eigvals", lower_eig, VALUES_ONLY, "linalg.eigvals"},
    {"_linalg_svd", lower_svd, .data = "linalg.svd"},
    {"linalg_lstsq", lower_lstsq, .data = "torch.linalg.lstsq"},
    {0},
};
