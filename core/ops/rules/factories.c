/* Ops that make a tensor from numbers alone, and fills. The _like and new_ forms are left to
 * PyTorch's composites, because they may name another device. */
#include <math.h>

#include "ops/lib/indices.h"

/* ---- Fills ---- */

/* The CPU lets a number overflow to infinity when it fills one element of a narrow float, which
 * torch.where(mask, x, -1e9) relies on. */
static Value load_filler(Op *op, Arg *value, DType dtype, Dims shape) {
  bool may_overflow = dtype != dtype_opmath(dtype) && dims_product(shape) == 1;
  return may_overflow ? load_as(op, value, dtype) : load_checked(op, value, dtype);
}

static void fill_with(Op *op, Arg *self, Value value) {
  allow_self_overlap(op);
  result_like(op, ir_expand(op->b, value, self->shape), self);
}

static void lower_fill(Op *op) {
  Arg *self = arg(op, "self"), *value = arg(op, "value");
  REQUIRE(op, value->shape.count == 0,
          "fill_ only supports 0-dimension value tensor but got tensor with %d dimensions.",
          value->shape.count);
  fill_with(op, self, load_filler(op, value, self->dtype, self->shape));
}

static void lower_zero(Op *op) {
  Arg *self = arg(op, "self");
  fill_with(op, self, ir_int(op->b, self->dtype, 0));
}

/* The dtype that a Python number gives a new tensor. */
static DType dtype_for_number(const Op *op, const Arg *number) {
  if (dtype_is(number->dtype, KIND_COMPLEX)) return dtype_complex(op->default_dtype);
  if (dtype_is(number->dtype, KIND_FLOAT)) return op->default_dtype;
  return number->dtype == TT_BOOL ? TT_BOOL : TT_I64;
}

static void result_of_size(Op *op, Value value) {
  Dims size = ints_arg(op, "size");
  for (int i = 0; i < size.count; i++)
    REQUIRE(op, size.at[i] >= 0, "Trying to create tensor with negative dimension %" PRId64 ": %s",
            size.at[i], dims_text(size).text);
  result(op, ir_expand(op->b, value, size));
}

static void lower_constant(Op *op) {
  result_of_size(op, ir_int(op->b, dtype_arg(op, op->default_dtype), op->rule->variant));
}

static void lower_full(Op *op) {
  Arg *value = arg(op, "fill_value");
  DType dtype = dtype_arg(op, dtype_for_number(op, value));
  result_of_size(op, load_filler(op, value, dtype, ints_arg(op, "size")));
}

static void lower_scalar_tensor(Op *op) {
  result(op, load_filler(op, arg(op, "s"), dtype_arg(op, op->default_dtype), NO_DIMS));
}

/* ---- Ranges ---- */

/* An out= tensor with the right number of elements keeps its shape. */
static void result_sequence(Op *op, Value sequence) {
  Arg *out = destination(op, 0);
  if (is_given(out) && dims_product(out->shape) == numel_of(op->b, sequence))
    sequence = ir_reshape(op->b, sequence, out->shape);
  result(op, sequence);
}

static Value counting(Builder *b, int64_t count, DType dtype) {
  return ir_convert(b, axis_positions(b, DIMS(count), 0), dtype);
}

static bool is_whole(const Arg *scalar) {
  return !is_given(scalar) || (dtype_is(scalar->dtype, KIND_EXACT) && scalar->dtype != TT_U64);
}

static void require_progress(Op *op, double span, double step) {
  REQUIRE(op, step > 0 || step < 0, "step must be nonzero");
  REQUIRE(op, step > 0 ? span >= 0 : span <= 0,
          "upper bound and lower bound inconsistent with step sign");
  REQUIRE(op, span / step < 0x1p62, "invalid size, possible overflow?");
}

/* Only the length shapes the program, so that a moving window of positions compiles once. */
static void arange_whole(Op *op, Arg *start, Arg *end, DType dtype) {
  Builder *b = op->b;
  bool starts_at_zero = !is_given(start) || scalar_equals(op, start, 0);
  int64_t span = starts_at_zero ? fixed_int(op, end) : fixed_difference(op, end, start);
  int64_t step = is_given(arg(op, "step")) ? fixed_int(op, arg(op, "step")) : 1;
  require_progress(op, (double)span, (double)step);
  if (builder_failed(b)) return;
  bool is_small = span > -(1 << 30) && span < (1 << 30) &&
                  (starts_at_zero || scalar_within(op, start, -(1 << 30), 1 << 30));
  DType wide = is_small ? TT_I32 : TT_I64;
  Value sequence = counting(b, span / step + (span % step != 0), wide);
  if (step != 1) sequence = ir_mul(b, sequence, ir_int(b, wide, step));
  if (!starts_at_zero) sequence = ir_add(b, sequence, load_as(op, start, wide));
  result_sequence(op, ir_convert(b, sequence, dtype));
}

enum { END_EXCLUDED, END_INCLUDED };

static void lower_range(Op *op) {
  Builder *b = op->b;
  bool includes_end = op->rule->variant == END_INCLUDED;
  bool is_exact =
      is_whole(arg(op, "start")) && is_whole(arg(op, "end")) && is_whole(arg(op, "step"));
  DType dtype = dtype_arg(op, is_exact && !includes_end ? TT_I64 : op->default_dtype);
  REQUIRE_KIND(op, dtype, KIND_REAL);
  if (is_exact && !includes_end) {
    arange_whole(op, arg(op, "start"), arg(op, "end"), dtype);
    return;
  }
  double start = fixed_arg(op, "start", 0), end = fixed_arg(op, "end", 0);
  double step = fixed_arg(op, "step", 1);
  REQUIRE(op, isfinite(start) && isfinite(end), "unsupported range: %g -> %g", start, end);
  require_progress(op, end - start, step);
  if (dtype == TT_I64) {
    start = trunc(start), end = trunc(end), step = trunc(step);
    REQUIRE_AS(op, TT_VALUE_ERROR, step != 0, "step must be nonzero");
  }
  if (builder_failed(b)) return;
  double steps = (end - start) / step;
  DType wide = dtype_is(dtype, KIND_FLOAT) ? TT_F64 : TT_I64;
  if (dtype_opmath(dtype) == TT_F32 && dtype != TT_F32) wide = TT_F32;
  Value sequence = counting(b, (int64_t)(includes_end ? steps + 1 : ceil(steps)), wide);
  sequence = ir_add(b, ir_mul(b, sequence, ir_float(b, wide, step)), ir_float(b, wide, start));
  result_sequence(op, ir_convert(b, sequence, dtype));
}

static void lower_space(Op *op) {
  Builder *b = op->b;
  Arg *start = arg(op, "start"), *end = arg(op, "end");
  int64_t steps = int_arg(op, "steps", 0);
  REQUIRE(op, start->shape.count == 0 && end->shape.count == 0,
          "%s only supports 0-dimensional start and end tensors, but got start with %d "
          "dimension(s) and end with %d dimension(s).",
          op->name, start->shape.count, end->shape.count);
  REQUIRE(op, steps >= 0, "number of steps must be non-negative");
  bool is_complex = dtype_is(start->dtype, KIND_COMPLEX) || dtype_is(end->dtype, KIND_COMPLEX);
  DType inferred = is_complex ? dtype_complex(op->default_dtype) : op->default_dtype;
  DType dtype = dtype_arg(op, inferred);
  REQUIRE(op, !is_complex || dtype_is(dtype, KIND_COMPLEX),
          "%s(): inferred dtype %s can't be safely cast to passed dtype %s", op->name,
          dtype_name(inferred), dtype_name(dtype));
  if (steps > 1) REQUIRE_KIND(op, dtype, KIND_NUMERIC);
  bool is_logarithmic = has_parameter(op, "base");
  bool needs_double = dtype_is(dtype, is_logarithmic ? KIND_ORDERED : KIND_EXACT);
  DType wide = needs_double ? TT_F64 : dtype;
  DType ends = is_logarithmic && steps == 1 ? wide : dtype;
  Value first = ir_convert(b, load_checked(op, start, ends), wide);
  Value sequence = evenly_spaced(b, first, ir_convert(b, load_checked(op, end, ends), wide), steps);
  if (is_logarithmic) sequence = ir_pow(b, ir_float(b, wide, fixed_arg(op, "base", 10)), sequence);
  result_sequence(op, ir_convert(b, sequence, dtype));
}

/* ---- Matrices ---- */

static void lower_eye(Op *op) {
  Builder *b = op->b;
  int64_t rows = int_arg(op, "n", 0), columns = int_arg(op, "m", rows);
  REQUIRE(op, rows >= 0, "n must be greater or equal to 0, got %" PRId64, rows);
  REQUIRE(op, columns >= 0, "m must be greater or equal to 0, got %" PRId64, columns);
  Value is_one = diagonal_mask(b, PRIM_EQ, rows, columns, 0);
  result(op, ir_convert(b, is_one, dtype_arg(op, op->default_dtype)));
}

/* How many elements of a matrix lie on or below a diagonal. */
static int64_t lower_triangle_size(int64_t rows, int64_t columns, int64_t diagonal) {
  int64_t count = 0;
  for (int64_t row = 0; row < rows; row++) {
    int64_t width = row + diagonal + 1;
    if (width >= columns) return count + (rows - row) * columns;
    if (width > 0) count += width;
  }
  return count;
}

static void lower_triangle_indices(Op *op) {
  Builder *b = op->b;
  int64_t rows = int_arg(op, "row", 0), columns = int_arg(op, "col", 0);
  REQUIRE(op, rows >= 0, "row must be non-negative, got%" PRId64, rows);
  REQUIRE(op, columns >= 0, "col must be non-negative, got%" PRId64, columns);
  DECLINE_UNLESS(op, rows < INT32_MAX && columns < INT32_MAX && rows * columns < INT32_MAX,
                 "the matrix is too large to mask");
  int64_t offset = clamp_diagonal(int_arg(op, "offset", 0), rows, columns);
  Prim side = (Prim)op->rule->variant;
  int64_t count = side == PRIM_LE ? lower_triangle_size(rows, columns, offset)
                                  : rows * columns - lower_triangle_size(rows, columns, offset - 1);
  Value flat = true_positions(b, diagonal_mask(b, side, rows, columns, offset), count);
  Value coordinates[2];
  for (int axis = 0; axis < 2; axis++)
    coordinates[axis] = ir_unsqueeze(b, unravel(b, flat, DIMS(rows, columns), axis), 0);
  result(op, ir_convert(b, ir_concat(b, coordinates, 2, 0), dtype_arg(op, TT_I64)));
}

const Rule factories_rules[] = {
    {"fill", lower_fill},
    {"zero", lower_zero},
    {"zeros", lower_constant, 0},
    {"_efficientzerotensor", lower_constant, 0},
    {"ones", lower_constant, 1},
    {"full", lower_full},
    {"scalar_tensor", lower_scalar_tensor},
    {"arange", lower_range, END_EXCLUDED},
    {"range", lower_range, END_INCLUDED},
    {"linspace", lower_space},
    {"logspace", lower_space},
    {"eye", lower_eye},
    {"tril_indices", lower_triangle_indices, PRIM_LE},
    {"triu_indices", lower_triangle_indices, PRIM_GE},
    {0},
};
