/* Distances between the rows of matrices. Not every compiler fuses the differences of all pairs
 * into their reduction, so the rows go in chunks. */
#include <math.h>

#include "ops/lib/chunks.h"
#include "ops/lib/layers.h"
#include "ops/lib/reducing.h"

/* [..., P, M] and [..., R, M] give [..., P, R, M]. */
static Value differences(Builder *b, Value left, Value right) {
  return ir_sub(b, ir_unsqueeze(b, left, rank_of(b, left) - 1),
                ir_unsqueeze(b, right, rank_of(b, right) - 2));
}

/* Over the rows of the left points. The result has a row of this width for each. */
static Chunks begin_rows(Builder *b, Value left, Value right, int64_t width, Value *out_result) {
  Dims all = shape_of(b, differences(b, left, right));
  if (all.count < 3) all = DIMS(1, 1, 1); /* the builder has failed */
  *out_result =
      ir_full(b, dtype_of(b, left), dims_append(dims_slice(all, 0, all.count - 2), width), 0);
  return chunks_begin(b, size_of(b, left, -2), dims_product(dims_remove(all, all.count - 3)),
                      out_result, 1);
}

static Value rows_of(const Chunks *rows, Value x) {
  return chunk_take(rows, x, rank_of(rows->b, x) - 2);
}

static Value end_rows(Chunks *rows, Value *result, Value part) {
  *result = chunk_put(rows, *result, rank_of(rows->b, *result) - 2, part);
  chunks_end(rows);
  return *result;
}

static Value distances_between(Op *op, Value left, Value right) {
  Value gaps = differences(op->b, left, right);
  return reduce_norm(op->b, gaps, fixed_arg(op, "p", 2), DIMS(rank_of(op->b, gaps) - 1));
}

static Value norm_slopes(Builder *b, Value x, Value norm, double p) {
  if (p == 0) return ir_full(b, dtype_of(b, x), shape_of(b, x), 0);
  if (p == 1) return ir_sign(b, x);
  if (isinf(p)) return keep_where(b, ir_eq(b, ir_abs(b, x), norm), ir_sign(b, x));
  Value ratio = ir_div(b, x, norm);
  if (p != 2) ratio = ir_mul(b, ir_sign(b, x), ir_pow(b, ir_abs(b, ratio), ir_like(b, x, p - 1)));
  return keep_where(b, ir_and(b, differs_from(b, norm, 0), differs_from(b, x, 0)), ratio);
}

/* The gradient of `left`, given that of the distances. */
static Value left_grad(Op *op, Value left, Value right, Value distances, Value grad) {
  Builder *b = op->b;
  int rank = rank_of(b, grad);
  Value gaps = differences(b, left, right);
  Value slopes = norm_slopes(b, gaps, ir_unsqueeze(b, distances, rank), fixed_arg(op, "p", 2));
  return ir_reduce(b, PRIM_ADD, ir_mul(b, slopes, ir_unsqueeze(b, grad, rank)), DIMS(rank - 1));
}

static void check_points(Op *op, const Arg *points) {
  REQUIRE(op, points->shape.count >= 2, "%s only supports at least 2D tensors, %s got: %dD",
          op->rule->name, points->name, points->shape.count);
  REQUIRE(op, dtype_is(points->dtype, KIND_FLOAT),
          "%s only supports floating-point dtypes, %s got: %s", op->rule->name, points->name,
          dtype_name(points->dtype));
  REQUIRE(op, fixed_arg(op, "p", 2) >= 0, "%s only supports non-negative p values", op->rule->name);
}

static void check_cdist(Op *op, const Arg *left, const Arg *right, Dims *out_shape) {
  int left_row = left->shape.count - 2, right_row = right->shape.count - 2;
  *out_shape = NO_DIMS;
  check_points(op, left);
  check_points(op, right);
  require_dtype(op, right, left->dtype);
  REQUIRE(op, left->shape.at[left_row + 1] == right->shape.at[right_row + 1],
          "X1 and X2 must have the same number of columns. X1: %s X2: %s",
          dims_text(left->shape).text, dims_text(right->shape).text);
  REQUIRE(op,
          dims_broadcast(dims_slice(left->shape, 0, left_row),
                         dims_slice(right->shape, 0, right_row), out_shape),
          "The batch sizes of X1 %s must match those of X2 %s", dims_text(left->shape).text,
          dims_text(right->shape).text);
  *out_shape = dims_concat(*out_shape, DIMS(left->shape.at[left_row], right->shape.at[right_row]));
}

static void lower_cdist(Op *op) {
  Builder *b = op->b;
  Arg *left = arg(op, "x1"), *right = arg(op, "x2");
  Dims shape;
  check_cdist(op, left, right, &shape);
  int64_t mode = int_arg(op, "compute_mode", 0);
  REQUIRE(op, mode >= 0 && mode <= 2, "possible modes: 0, 1, 2, but was: %" PRId64, mode);
  Value x = load_wide(op, left), y = load_wide(op, right), all = 0;
  Chunks rows = begin_rows(b, x, y, size_of(b, y, -2), &all);
  Value part = distances_between(op, rows_of(&rows, x), y);
  result(op, ir_convert(b, end_rows(&rows, &all, part), left->dtype));
}

static Value load_distances(Op *op, const char *name, Dims shape, const Arg *points) {
  require_shape(op, arg(op, name), shape);
  return load_as(op, arg(op, name), dtype_opmath(points->dtype));
}

static void lower_cdist_backward(Op *op) {
  Arg *left = arg(op, "x1"), *right = arg(op, "x2");
  Dims shape;
  check_cdist(op, left, right, &shape);
  Value x = load_wide(op, left), y = load_wide(op, right), all = 0;
  Value distances = load_distances(op, "cdist", shape, left);
  Value grad = load_distances(op, "grad", shape, left);
  Chunks rows = begin_rows(op->b, x, y, size_of(op->b, x, -1), &all);
  Value points = rows_of(&rows, x);
  distances = rows_of(&rows, distances);
  Value part = left_grad(op, points, y, distances, rows_of(&rows, grad));
  result(op, ir_convert(op->b, end_rows(&rows, &all, part), left->dtype));
}

/* ---- pdist lists the upper triangle of cdist(x, x), row by row ---- */

static void check_pdist(Op *op, const Arg *points) {
  enum { MAX_ROWS = 46340 }; /* whose square fits int32 */
  check_points(op, points);
  REQUIRE(op, points->shape.count == 2, "pdist only supports 2D tensors, got: %dD",
          points->shape.count);
  DECLINE_UNLESS(op, points->shape.at[0] <= MAX_ROWS, "there are too many rows");
}

static Dims pair_list_shape(int64_t rows) { return DIMS(dims_product(DIMS(rows, rows - 1)) / 2); }

/* Where the list has each pair with a row of the chunk, and -1 for those that `keeps` rejects. */
static Value pair_places(const Chunks *chunks, Prim keeps) {
  Builder *b = chunks->b;
  int64_t rows = chunks->length;
  Value row = ir_unsqueeze(b, chunk_positions(chunks), 1), column = positions_along(b, rows, 1, 2);
  Value first = ir_min(b, row, column), second = ir_max(b, row, column);
  Value skipped = over(b, ir_mul(b, plus(b, first, 1), plus(b, first, 2)), 2);
  Value places = ir_sub(b, ir_add(b, times(b, first, (double)rows), second), skipped);
  return ir_select(b, ir_binary(b, keeps, row, column), places, ir_int(b, TT_I32, -1));
}

static void lower_pdist(Op *op) {
  Builder *b = op->b;
  Arg *self = arg(op, "self");
  check_pdist(op, self);
  int64_t rows = self->shape.at[0];
  Value x = load_wide(op, self), list = ir_full(b, self->dtype, pair_list_shape(rows), 0);
  if (rows >= 2) {
    Chunks chunks = chunks_begin(b, rows, numel_of(b, x), &list, 1);
    Value part = ir_convert(b, distances_between(op, rows_of(&chunks, x), x), self->dtype);
    list = ir_put(b, SCATTER_REPLACE, list, 0, pair_places(&chunks, PRIM_LT), part);
    chunks_end(&chunks);
  }
  result(op, list);
}

static void lower_pdist_backward(Op *op) {
  Builder *b = op->b;
  Arg *self = arg(op, "self");
  check_pdist(op, self);
  int64_t rows = self->shape.at[0];
  Value distances = load_distances(op, "pdist", pair_list_shape(rows), self);
  Value grad = load_distances(op, "grad", pair_list_shape(rows), self);
  if (rows < 2) {
    result(op, ir_full(b, self->dtype, self->shape, 0));
    return;
  }
  Value x = load_wide(op, self), all = 0;
  Chunks chunks = begin_rows(b, x, x, self->shape.at[1], &all);
  Value places = pair_places(&chunks, PRIM_NE), points = rows_of(&chunks, x);
  grad = keep_where(b, is_at_least(b, places, 0), ir_take(b, grad, 0, places));
  Value part = left_grad(op, points, x, ir_take(b, distances, 0, places), grad);
  result(op, ir_convert(b, end_rows(&chunks, &all, part), self->dtype));
}

const Rule distance_rules[] = {
    {"_cdist_forward", lower_cdist},
    {"_cdist_backward", lower_cdist_backward},
    {"_pdist_forward", lower_pdist},
    {"_pdist_backward", lower_pdist_backward},
    {0},
};
