#include "ops/lib/matrix_args.h"

#include <string.h>

#include "ops/geometry.h"

static int64_t rows_of(const Arg *matrix) { return matrix->shape.at[matrix->shape.count - 2]; }
static int64_t columns_of(const Arg *matrix) { return matrix->shape.at[matrix->shape.count - 1]; }

/* ---- Checks ---- */

static void check_rank(Op *op, const Arg *matrix) {
  REQUIRE(op, matrix->shape.count >= 2, "%s: The input tensor %s must have at least 2 dimensions.",
          function_name(op), matrix->name);
  DECLINE_UNLESS(op, rows_of(matrix) < INT32_MAX && columns_of(matrix) < INT32_MAX,
                 "a matrix is too large for 32-bit positions");
}

static void check_precision(Op *op, const Arg *matrix) {
  DType real = dtype_real(matrix->dtype);
  REQUIRE_AS(op, TT_NOT_IMPLEMENTED, dtype_is(real, KIND_FLOAT),
             "%s: Expected a floating point or complex tensor as input. Got %s", function_name(op),
             dtype_name(matrix->dtype));
  REQUIRE_AS(op, TT_NOT_IMPLEMENTED, real == TT_F32 || real == TT_F64,
             "%s: Low precision dtypes not supported. Got %s", function_name(op),
             dtype_name(matrix->dtype));
}

void check_matrix(Op *op, const Arg *matrix) {
  check_rank(op, matrix);
  check_precision(op, matrix);
}

void check_square(Op *op, const Arg *matrix) {
  check_rank(op, matrix);
  REQUIRE(op, rows_of(matrix) == columns_of(matrix),
          "%s: %s must be batches of square matrices, but they are %" PRId64 " by %" PRId64
          " matrices",
          function_name(op), matrix->name, rows_of(matrix), columns_of(matrix));
  check_precision(op, matrix);
}

void check_same_dtype(Op *op, const Arg *first, const Arg *second) {
  REQUIRE(op, first->dtype == second->dtype,
          "%s: Expected %s and %s to have the same dtype, but found %s and %s instead",
          function_name(op), first->name, second->name, dtype_name(first->dtype),
          dtype_name(second->dtype));
}

void check_system(Op *op, const Arg *matrix, const Arg *right_side, bool is_left) {
  check_square(op, matrix);
  check_rank(op, right_side);
  check_same_dtype(op, matrix, right_side);
  REQUIRE(op, rows_of(matrix) == (is_left ? rows_of(right_side) : columns_of(right_side)),
          "%s: Incompatible shapes of A and B for the equation %s (%" PRId64 "x%" PRId64
          " and %" PRId64 "x%" PRId64 ")",
          function_name(op), is_left ? "AX = B" : "XA = B", rows_of(matrix), columns_of(matrix),
          rows_of(right_side), columns_of(right_side));
}

void check_pivots(Op *op, const Arg *factors, const Arg *pivots) {
  if (builder_failed(op->b)) return;
  int64_t length = rows_of(factors) < columns_of(factors) ? rows_of(factors) : columns_of(factors);
  Dims expected = dims_append(batch_of(factors), length);
  REQUIRE(op, dims_equal(pivots->shape, expected),
          "%s: Expected pivots of shape %s, but got pivots with shape %s instead",
          function_name(op), dims_text(expected).text, dims_text(pivots->shape).text);
}

static const char *failure_of(const char *function) {
  static const struct {
    const char *word, *text;
  } failures[] = {
      {"inv",
       "A diagonal element is zero, the inversion could not be completed because the input "
       "matrix is singular."},
      {"solve", "The solver failed because the input matrix is singular."},
      {"cholesky",
       "The factorization could not be completed because the input is not "
       "positive-definite."},
      {"lstsq",
       "The least squares solution could not be computed because the input matrix does "
       "not have full rank."},
      {"factor",
       "A diagonal element of the factorization is zero, and solving with it would "
       "result in a division by zero."},
  };
  for (int i = 0; i < COUNT_OF(failures); i++)
    if (strstr(function, failures[i].word)) return failures[i].text;
  return "The algorithm failed to converge because the input matrix is ill-conditioned or "
         "contained non-finite values.";
}

void require_success(Op *op, Value info, const char *function) {
  /* Of a singular factorisation, PyTorch raises a plain RuntimeError. */
  TtCode code = strstr(function, "factor") ? TT_RUNTIME_ERROR : TT_LINALG_ERROR;
  require_on_device(op, is_equal_to(op->b, info, 0), code, "%s: %s", function,
                    failure_of(function));
}

void check_errors_if_asked(Op *op, Value info) {
  if (bool_arg(op, "check_errors", false)) require_success(op, info, function_name(op));
}

/* ---- Arguments ---- */

Dims batch_of(const Arg *matrix) { return dims_slice(matrix->shape, 0, matrix->shape.count - 2); }

Dims common_batch(Op *op, const Arg *first, const Arg *second) {
  Dims batch = NO_DIMS;
  if (!dims_broadcast(batch_of(first), batch_of(second), &batch))
    builder_fail(op->b, TT_RUNTIME_ERROR,
                 "%s: The batch dimensions of %s, %s, must match those of %s, %s, or be 1",
                 function_name(op), first->name, dims_text(batch_of(first)).text, second->name,
                 dims_text(batch_of(second)).text);
  return batch;
}

bool holds_vectors(const Arg *matrix, const Arg *right_side) {
  return right_side->shape.count == 1 ||
         dims_equal(right_side->shape, dims_slice(matrix->shape, 0, matrix->shape.count - 1));
}

Arg as_columns(const Arg *vectors) {
  return (Arg){.name = vectors->name,
               .kind = vectors->kind,
               .dtype = vectors->dtype,
               .shape = dims_append(vectors->shape, 1)};
}

static Value unstacked(Builder *b, Value stack, Dims batch) {
  return ir_reshape(b, stack,
                    dims_concat(batch, DIMS(row_count(b, stack), column_count(b, stack))));
}

static Value stacked(Builder *b, Value x, Dims batch) {
  Dims matrix = DIMS(size_of(b, x, -2), size_of(b, x, -1));
  return ir_reshape(b, ir_expand(b, x, dims_concat(batch, matrix)),
                    dims_insert(matrix, BATCH_AXIS, dims_product(batch)));
}

Value load_stack(Op *op, Arg *matrix, Dims batch) {
  return stacked(op->b, load(op, matrix), batch);
}

Value load_columns(Op *op, Arg *vectors, Dims batch) {
  return stacked(op->b, ir_reshape(op->b, load(op, vectors), as_columns(vectors).shape), batch);
}

Value broadcast_stack(Builder *b, Value stack, Dims from, Dims to) {
  return stacked(b, unstacked(b, stack, from), to);
}

/* ---- Results ---- */

void result_row_major(Op *op, Value stack, Dims batch) {
  result(op, unstacked(op->b, stack, batch));
}

void result_column_major(Op *op, Value stack, Dims batch) {
  Value x = unstacked(op->b, stack, batch);
  if (builder_failed(op->b)) return;
  Dims swap = dims_concat(dims_range(0, batch.count), DIMS(batch.count + 1, batch.count));
  Dims strides = strides_for_format(dims_pick(shape_of(op->b, x), swap), TT_CONTIGUOUS);
  result_strided(op, x, dims_pick(strides, swap));
}

void result_vectors(Op *op, Value stack, Dims batch) {
  result(op, ir_reshape(op->b, stack, dims_append(batch, row_count(op->b, stack))));
}

void result_numbers(Op *op, Value stack, Dims batch) {
  result(op, ir_reshape(op->b, stack, batch));
}

void result_omitted(Op *op, DType dtype) { result(op, ir_full(op->b, dtype, DIMS(0), 0)); }
