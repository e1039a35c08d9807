/* The matrix exponential and the cross product. */
#include "ops/lib/matrix_args.h"

/* The series is summed in blocks of four terms, which takes seven products for twenty terms. */
enum { BLOCK_TERMS = 4, SERIES_TERMS = 20 };

/* Enough to bring the largest double down to one. */
enum { MAX_SQUARINGS = 1024 };

static Value exponential_series(Builder *b, Value x) {
  int64_t size = row_count(b, x);
  Value powers[BLOCK_TERMS + 1] = {identity_stack(b, x, size, size), x};
  for (int k = 2; k <= BLOCK_TERMS; k++) powers[k] = ir_matmul_exact(b, powers[k - 1], x);
  DType real = dtype_real(dtype_of(b, x));
  Value sum = 0;
  for (int k = SERIES_TERMS - 1; k >= 0; k--) {
    Value term = scaled_by(b, powers[k % BLOCK_TERMS], ir_float(b, real, 1 / tgamma(k + 1)));
    sum = sum ? ir_add(b, sum, term) : term;
    if (k && k % BLOCK_TERMS == 0) sum = ir_matmul_exact(b, sum, powers[BLOCK_TERMS]);
  }
  return sum;
}

/* Halves each matrix until the series is exact to rounding, and squares the sum as often. */
static Value exponential(Builder *b, Value x) {
  Value norm = ir_reduce_keepdim(b, PRIM_MAX, column_sums(b, ir_abs(b, x)), DIMS(COLUMN_AXIS));
  Value is_finite = ir_is_finite(b, norm);
  Value excess = over(b, norm, dtype_of(b, norm) == TT_F32 ? 3 : 1);
  Value halvings = at_least(b, ir_ceil(b, times(b, ir_log(b, excess), M_LOG2E)), 0);
  halvings = keep_where(b, is_finite, halvings);
  Value sum = exponential_series(b, divided_by(b, x, ir_pow(b, ir_like(b, norm, 2), halvings)));
  Value carried[] = {any_of(b, is_above(b, halvings, 0)), sum};
  Loop loop = ir_for_while(b, MAX_SQUARINGS, carried, COUNT_OF(carried));
  Value remaining = ir_sub(b, halvings, ir_convert(b, loop.step, dtype_of(b, norm)));
  carried[0] = any_of(b, is_above(b, remaining, 1));
  carried[1] = ir_select(b, is_above(b, remaining, 0), ir_matmul_exact(b, carried[1], carried[1]),
                         carried[1]);
  ir_end_for(b, &loop);
  return replace_where(b, ir_not(b, is_finite), NAN, carried[1]);
}

static void lower_matrix_exp(Op *op) {
  Builder *b = op->b;
  Arg *self = arg(op, "self"), widened = *self;
  widened.dtype = dtype_opmath(self->dtype);
  check_square(op, &widened);
  Value x = ir_convert(b, load_stack(op, self, batch_of(self)), widened.dtype);
  if (numel_of(b, x)) x = row_count(b, x) == 1 ? ir_exp(b, x) : exponential(b, x);
  result_row_major(op, ir_convert(b, x, self->dtype), batch_of(self));
}

/* Component i of the result is component i + distance, of three. */
static Value cycled(Builder *b, Value x, int axis, int64_t distance) {
  Value parts[] = {ir_narrow(b, x, axis, distance, 3 - distance),
                   ir_narrow(b, x, axis, 0, distance)};
  return ir_concat(b, parts, 2, axis);
}

static void lower_cross(Op *op) {
  Builder *b = op->b;
  Arg *self = arg(op, "self"), *other = arg(op, "other");
  REQUIRE(op, self->shape.count == other->shape.count,
          "linalg.cross: inputs must have the same number of dimensions.");
  REQUIRE_AS(op, TT_INDEX_ERROR, self->shape.count,
             "Dimension specified as %" PRId64 " but tensor has no dimensions",
             int_arg(op, "dim", -1));
  int axis = axis_arg(op, "dim", self->shape.count);
  REQUIRE(op, self->shape.at[axis] == 3 && other->shape.at[axis] == 3,
          "linalg.cross: inputs dimension %" PRId64 " must have length 3. Got %" PRId64
          " and %" PRId64,
          int_arg(op, "dim", -1), self->shape.at[axis], other->shape.at[axis]);
  BROADCAST_SHAPE(op, self, other);
  check_same_dtype(op, self, other);
  REQUIRE_KIND(op, self->dtype, KIND_NUMERIC);
  if (is_given(destination(op, 0))) forbid_overlap(op);
  Value x = load_as(op, self, dtype_opmath(self->dtype));
  Value y = load_as(op, other, dtype_opmath(self->dtype));
  Value product = ir_sub(b, ir_mul(b, cycled(b, x, axis, 1), cycled(b, y, axis, 2)),
                         ir_mul(b, cycled(b, x, axis, 2), cycled(b, y, axis, 1)));
  result(op, ir_convert(b, product, self->dtype));
}

const Rule matrix_functions_rules[] = {
    {"linalg_matrix_exp", lower_matrix_exp, .data = "linalg.matrix_exp"},
    {"linalg_cross", lower_cross, .data = "linalg.cross"},
    {0},
};
