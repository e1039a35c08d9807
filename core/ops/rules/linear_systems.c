/* Square systems: triangular solves, Cholesky, LU, and the inverses and determinants from them. */
#include "ops/geometry.h"
#include "ops/lib/elimination.h"
#include "ops/lib/matrix_args.h"

/* Whether an op returns `info`, or raises by itself. */
enum { RETURNS_INFO, RAISES };

static void lower_check_errors(Op *op) {
  ignore_args(op, "is_matrix");
  require_success(op, load(op, arg(op, "info")), string_arg(op, "api_name", ""));
}

/* ---- Triangular systems ---- */

static void lower_solve_triangular(Op *op) {
  Arg *matrix = arg(op, "self"), *right_side = arg(op, "B");
  Triangular form = {bool_arg(op, "left", true), !bool_arg(op, "upper", false),
                     bool_arg(op, "unitriangular", false)};
  check_system(op, matrix, right_side, form.is_left);
  Dims batch = common_batch(op, matrix, right_side);
  Value x = load_stack(op, right_side, batch);
  result_column_major(op, solve_triangular(op->b, load_stack(op, matrix, batch), x, form), batch);
}

static void lower_triangular_solve(Op *op) {
  Builder *b = op->b;
  Arg *matrix = arg(op, "A"), *right_side = arg(op, "self");
  check_system(op, matrix, right_side, true);
  bool is_transposed = bool_arg(op, "transpose", false);
  Triangular form = {true, bool_arg(op, "upper", true) == is_transposed,
                     bool_arg(op, "unitriangular", false)};
  Dims batch = common_batch(op, matrix, right_side);
  Value a = load_stack(op, matrix, batch), x = load_stack(op, right_side, batch);
  result_column_major(op, solve_triangular(b, is_transposed ? transpose_of(b, a) : a, x, form),
                      batch);
  result_column_major(op, a, batch);
}

/* ---- Cholesky ---- */

static Value adjoint_if_upper(Op *op, Value x) {
  return bool_arg(op, "upper", false) ? adjoint_of(op->b, x) : x;
}

static void lower_cholesky(Op *op) {
  Arg *self = arg(op, "self");
  check_square(op, self);
  Dims batch = batch_of(self);
  Cholesky factor = factor_cholesky(op->b, adjoint_if_upper(op, load_stack(op, self, batch)));
  result_column_major(op, adjoint_if_upper(op, factor.lower), batch);
  if (op->rule->variant == RAISES) {
    require_success(op, factor.info, function_name(op));
    return;
  }
  check_errors_if_asked(op, factor.info);
  result_numbers(op, factor.info, batch);
}

static Value solve_cholesky(Builder *b, Value lower, Value right_side) {
  Value halfway = solve_triangular(b, lower, right_side, LOWER_TRIANGLE);
  return solve_triangular(b, adjoint_of(b, lower), halfway, UPPER_TRIANGLE);
}

static void lower_cholesky_solve(Op *op) {
  Arg *factor = arg(op, has_parameter(op, "A") ? "A" : "input2"), *right_side = arg(op, "self");
  check_system(op, factor, right_side, true);
  Dims batch = common_batch(op, factor, right_side);
  Value lower = adjoint_if_upper(op, load_stack(op, factor, batch));
  result_column_major(op, solve_cholesky(op->b, lower, load_stack(op, right_side, batch)), batch);
}

static void lower_cholesky_inverse(Op *op) {
  Builder *b = op->b;
  Arg *self = arg(op, "self");
  check_square(op, self);
  Value lower = adjoint_if_upper(op, load_stack(op, self, batch_of(self)));
  int64_t size = row_count(b, lower);
  require_success(op, first_zero_on_diagonal(b, lower), function_name(op));
  Value inverse = solve_cholesky(b, lower, identity_stack(b, lower, size, size));
  result_column_major(op, hermitian_from_lower(b, inverse), batch_of(self));
}

/* ---- LU ---- */

static void check_pivoting(Op *op) {
  REQUIRE(op, bool_arg(op, "pivot", true), "%s: LU without pivoting is not implemented",
          function_name(op));
}

static void result_packed(Op *op, Lu lu, Dims batch) {
  result_column_major(op, lu.packed, batch);
  result_vectors(op, plus(op->b, lu.pivots, 1), batch);
}

static void result_info(Op *op, Lu lu, Dims batch) {
  Value info = first_zero_on_diagonal(op->b, lu.packed);
  check_errors_if_asked(op, info);
  result_numbers(op, info, batch);
}

static void lower_lu_factor(Op *op) {
  Arg *matrix = arg(op, "A");
  check_matrix(op, matrix);
  check_pivoting(op);
  Dims batch = batch_of(matrix);
  Lu lu = factor_lu(op->b, load_stack(op, matrix, batch));
  result_packed(op, lu, batch);
  result_info(op, lu, batch);
}

static void result_permutation(Op *op, Lu lu, Dims batch) {
  Builder *b = op->b;
  Value order = pivoted_order(b, lu.pivots, row_count(b, lu.packed), false);
  Value is_one = ir_eq(b, row_numbers(b, order), transpose_of(b, order));
  result_row_major(op, ir_convert(b, is_one, dtype_of(b, lu.packed)), batch);
}

static void result_triangles(Op *op, Value packed, Dims batch) {
  Builder *b = op->b;
  int64_t rows = row_count(b, packed), inner = diagonal_length(b, packed);
  Value lower = triangle_of(b, PRIM_GT, resized(b, packed, rows, inner));
  result_row_major(op, ir_add(b, lower, identity_stack(b, packed, rows, inner)), batch);
  Value upper = resized(b, packed, inner, column_count(b, packed));
  result_row_major(op, triangle_of(b, PRIM_LE, upper), batch);
}

static void lower_lu(Op *op) {
  Arg *matrix = arg(op, "A");
  check_matrix(op, matrix);
  check_pivoting(op);
  Dims batch = batch_of(matrix);
  Lu lu = factor_lu(op->b, load_stack(op, matrix, batch));
  result_permutation(op, lu, batch);
  result_triangles(op, lu.packed, batch);
}

static Lu load_lu(Op *op, Arg *packed, Arg *pivots, Dims batch) {
  Builder *b = op->b;
  if (pivots->dtype != TT_I32)
    builder_fail(b, TT_RUNTIME_ERROR, "%s: pivots should be a Tensor of scalar type torch.int32",
                 function_name(op));
  check_pivots(op, packed, pivots);
  Lu lu = {load_stack(op, packed, batch), plus(b, load_columns(op, pivots, batch), -1)};
  Value is_valid = ir_and(b, is_at_least(b, lu.pivots, 0),
                          is_below(b, lu.pivots, (double)row_count(b, lu.packed)));
  require_on_device(op, is_valid, TT_RUNTIME_ERROR,
                    "pivots must be between 1 and LU.size(-2) inclusive");
  return lu;
}

static void lower_lu_unpack(Op *op) {
  Arg *packed = arg(op, "LU_data"), *pivots = arg(op, "LU_pivots");
  REQUIRE(op, packed->shape.count >= 2,
          "torch.lu_unpack: Expected tensor with 2 or more dimensions. Got size: %s instead",
          dims_text(packed->shape).text);
  Dims batch = batch_of(packed);
  if (bool_arg(op, "unpack_pivots", true))
    result_permutation(op, load_lu(op, packed, pivots, batch), batch);
  else
    result_omitted(op, packed->dtype);
  if (bool_arg(op, "unpack_data", true)) {
    result_triangles(op, load_stack(op, packed, batch), batch);
  } else {
    result_omitted(op, packed->dtype);
    result_omitted(op, packed->dtype);
  }
}

/* XA = B is the adjoint of a system from the left. */
static void result_solution(Op *op, Lu lu, Value right_side, bool is_adjoint, Dims batch) {
  Builder *b = op->b;
  if (bool_arg(op, "left", true))
    result_column_major(op, solve_lu(b, lu, right_side, is_adjoint), batch);
  else
    result_row_major(op, adjoint_of(b, solve_lu(b, lu, adjoint_of(b, right_side), !is_adjoint)),
                     batch);
}

static void lower_lu_solve(Op *op) {
  Arg *packed = arg(op, "LU"), *right_side = arg(op, "B");
  check_system(op, packed, right_side, bool_arg(op, "left", true));
  Dims batch = common_batch(op, packed, right_side);
  Lu lu = load_lu(op, packed, arg(op, "pivots"), batch);
  result_solution(op, lu, load_stack(op, right_side, batch), bool_arg(op, "adjoint", false), batch);
}

/* The CPU lays a batch of vectors out as if it were matrices, column by column. */
static void result_solved_vectors(Op *op, Value x, Dims batch) {
  if (!batch.count) {
    result_vectors(op, x, batch);
    return;
  }
  Dims outer = dims_remove(batch, batch.count - 1);
  Dims shape = DIMS(dims_product(outer), batch.at[outer.count], row_count(op->b, x));
  result_column_major(op, ir_reshape(op->b, x, shape), outer);
}

static void lower_solve(Op *op) {
  Builder *b = op->b;
  Arg *matrix = arg(op, "A"), *right_side = arg(op, "B");
  bool has_vectors = holds_vectors(matrix, right_side), is_left = bool_arg(op, "left", true);
  Arg columns = has_vectors ? as_columns(right_side) : *right_side;
  check_system(op, matrix, &columns, is_left);
  REQUIRE(op, is_left || !has_vectors,
          "linalg.solve: Vector broadcasting of the left hand side is not supported for "
          "left=False. In this case linalg.solve is equivalent to B / A.squeeze(-1)");
  Dims own = batch_of(matrix), batch = common_batch(op, matrix, &columns);
  Lu lu = factor_lu(b, load_stack(op, matrix, own));
  Lu each = {broadcast_stack(b, lu.packed, own, batch), broadcast_stack(b, lu.pivots, own, batch)};
  if (has_vectors)
    result_solved_vectors(op, solve_lu(b, each, load_columns(op, right_side, batch), false), batch);
  else
    result_solution(op, each, load_stack(op, right_side, batch), false, batch);
  result_packed(op, lu, own);
  result_info(op, lu, own);
}

static void lower_inverse(Op *op) {
  Builder *b = op->b;
  Arg *matrix = arg(op, "A");
  check_square(op, matrix);
  Dims batch = batch_of(matrix);
  Lu lu = factor_lu(b, load_stack(op, matrix, batch));
  int64_t size = row_count(b, lu.packed);
  result_column_major(op, solve_lu(b, lu, identity_stack(b, lu.packed, size, size), false), batch);
  result_info(op, lu, batch);
}

/* ---- Determinants ---- */

/* PyTorch factors the transpose of a contiguous real matrix, and its derivatives count on that. */
static Lu factor_for_determinant(Op *op, Arg *matrix) {
  check_square(op, matrix);
  Value x = load_stack(op, matrix, batch_of(matrix));
  bool is_transposed =
      dtype_is(matrix->dtype, KIND_FLOAT) &&
      geometry_has_format(&(Geometry){matrix->shape, matrix->strides}, TT_CONTIGUOUS);
  return factor_lu(op->b, is_transposed ? transpose_of(op->b, x) : x);
}

/* The product of a vector's elements, negated for each swap of two rows. */
static Value signed_product(Builder *b, Value factors, Value pivots) {
  Value is_swapped = ir_ne(b, pivots, row_numbers(b, pivots));
  return ir_reduce(b, PRIM_MUL, ir_select(b, is_swapped, ir_neg(b, factors), factors),
                   DIMS(ROW_AXIS));
}

static void lower_determinant(Op *op) {
  Arg *matrix = arg(op, "A");
  Dims batch = batch_of(matrix);
  Lu lu = factor_for_determinant(op, matrix);
  result_numbers(op, signed_product(op->b, diagonal_of(op->b, lu.packed), lu.pivots), batch);
  result_packed(op, lu, batch);
}

static void lower_log_determinant(Op *op) {
  Builder *b = op->b;
  Arg *matrix = arg(op, "A");
  Dims batch = batch_of(matrix);
  Lu lu = factor_for_determinant(op, matrix);
  Value diagonal = diagonal_of(b, lu.packed);
  result_numbers(op, signed_product(b, ir_sign(b, diagonal), lu.pivots), batch);
  result_numbers(op, column_sums(b, ir_log(b, ir_abs(b, diagonal))), batch);
  result_packed(op, lu, batch);
}

const Rule linear_systems_rules[] = {
    {"_linalg_check_errors", lower_check_errors},
    {"linalg_solve_triangular", lower_solve_triangular, .data = "linalg.solve_triangular"},
    {"triangular_solve", lower_triangular_solve, .data = "triangular_solve"},
    {"linalg_cholesky_ex", lower_cholesky, RETURNS_INFO, "linalg.cholesky"},
    {"cholesky", lower_cholesky, RAISES, "cholesky"},
    {"_cholesky_solve_helper", lower_cholesky_solve, .data = "cholesky_solve"},
    {"cholesky_solve", lower_cholesky_solve, .data = "cholesky_solve"},
    {"cholesky_inverse", lower_cholesky_inverse, .data = "cholesky_inverse"},
    {"linalg_lu_factor_ex", lower_lu_factor, .data = "linalg.lu_factor"},
    {"linalg_lu", lower_lu, .data = "linalg.lu"},
    {"lu_unpack", lower_lu_unpack, .data = "torch.lu_unpack"},
    {"linalg_lu_solve", lower_lu_solve, .data = "linalg.lu_solve"},
    {"_linalg_solve_ex", lower_solve, .data = "linalg.solve"},
    {"linalg_inv_ex", lower_inverse, .data = "linalg.inv"},
    {"_linalg_det", lower_determinant, .data = "linalg.det"},
    {"_linalg_slogdet", lower_log_determinant, .data = "linalg.slogdet"},
    {0},
};
