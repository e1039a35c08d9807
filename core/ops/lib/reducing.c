#include "ops/lib/reducing.h"

#include "ops/lib/maths.h"
#include "ops/lib/positions.h"
#include "ops/rule.h"

int64_t reduced_count(Dims shape, Dims axes) { return dims_product(dims_pick(shape, axes)); }

Value restore_axes(Builder *b, Value reduced, Dims axes) {
  Dims shape = shape_of(b, reduced);
  for (int i = 0; i < axes.count; i++) shape = dims_insert(shape, (int)axes.at[i], 1);
  return ir_reshape(b, reduced, shape);
}

Value divide_by_count(Builder *b, Value x, double count) {
  if (has_kind(b, x, KIND_COMPLEX))
    return ir_complex(b, divide_by_count(b, ir_real(b, x), count),
                      divide_by_count(b, ir_imag(b, x), count));
  int exponent;
  Value divisor = ir_like(b, x, count), hidden = divisor;
  if (frexp(count, &exponent) != 0.5) ir_barrier(b, &divisor, 1, &hidden);
  return ir_div(b, x, hidden);
}

Value reduce_mean(Builder *b, Value x, Dims axes) {
  int64_t count = reduced_count(shape_of(b, x), axes);
  return divide_by_count(b, ir_reduce(b, PRIM_ADD, x, axes), (double)count);
}

Value count_true(Builder *b, Value mask, Dims axes) {
  DType dtype = position_dtype(reduced_count(shape_of(b, mask), axes));
  return ir_reduce(b, PRIM_ADD, ir_convert(b, mask, dtype), axes);
}

/* ---- Norms ---- */

static Value squared_magnitude(Builder *b, Value x) {
  if (!has_kind(b, x, KIND_COMPLEX)) return ir_mul(b, x, x);
  return ir_add(b, squared_magnitude(b, ir_real(b, x)), squared_magnitude(b, ir_imag(b, x)));
}

Value reduce_power_sum(Builder *b, Value x, double order, Dims axes) {
  if (order == 2) return ir_reduce(b, PRIM_ADD, squared_magnitude(b, x), axes);
  Value terms = ir_abs(b, x);
  if (order != 1) terms = ir_pow(b, terms, ir_like(b, terms, order));
  return ir_reduce(b, PRIM_ADD, terms, axes);
}

Value reduce_norm(Builder *b, Value x, double order, Dims axes) {
  if (order == 0) {
    Value count = count_true(b, ir_convert(b, x, TT_BOOL), axes);
    return ir_convert(b, count, dtype_real(dtype_of(b, x)));
  }
  int64_t count = reduced_count(shape_of(b, x), axes);
  /* A lone element is not raised to a power, which could overflow. */
  if (count == 1 || (count == 0 && order == INFINITY))
    return ir_reduce(b, PRIM_ADD, ir_abs(b, x), axes);
  if (isinf(order)) return ir_reduce(b, order > 0 ? PRIM_MAX : PRIM_MIN, ir_abs(b, x), axes);
  Value total = reduce_power_sum(b, x, order, axes);
  if (order == 1) return total;
  return order == 2 ? ir_sqrt(b, total) : ir_pow(b, total, ir_like(b, total, 1 / order));
}

Value limit_norm(Builder *b, Value x, double order, Dims axes, Value most) {
  DType dtype = dtype_of(b, x);
  Value norm = reduce_norm(b, ir_convert(b, x, dtype_opmath(dtype)), order, axes);
  Value shrink = ir_div(b, most, plus(b, norm, 1e-7));
  Value factor = ir_select(b, ir_gt(b, norm, most), shrink, ir_like(b, norm, 1));
  return ir_mul(b, x, restore_axes(b, ir_convert(b, factor, dtype), axes));
}

/* ---- Sums of exponentials ---- */

/* What to subtract before exp: the peak, unless that would turn an infinity into NaN. */
static Value exponent_shift(Builder *b, Value peak, DType dtype) {
  return ir_convert(b, keep_where(b, ir_is_finite(b, peak), peak), dtype);
}

Value reduce_logsumexp(Builder *b, Value x, Dims axes) {
  Value shift = exponent_shift(b, ir_reduce(b, PRIM_MAX, ir_real(b, x), axes), dtype_of(b, x));
  Value terms = ir_exp(b, ir_sub(b, x, restore_axes(b, shift, axes)));
  return ir_add(b, ir_log(b, ir_reduce(b, PRIM_ADD, terms, axes)), shift);
}

/* Adds a sum to another. Each is a pair that stands for exp(leader) * (1 + rest), so that a large
 * leader is rounded only once. */
static void add_exponentials(Builder *b, Value sum[2], const Value other[2]) {
  Value other_leads = ir_gt(b, ir_real(b, other[0]), ir_real(b, sum[0])), low[2];
  for (int i = 0; i < 2; i++) {
    low[i] = ir_select(b, other_leads, sum[i], other[i]);
    sum[i] = ir_select(b, other_leads, other[i], sum[i]);
  }
  Value peak = ir_real(b, sum[0]);
  Value is_same_infinity = ir_and(b, ir_eq(b, peak, ir_real(b, low[0])), is_infinite(b, peak));
  Value ratio = replace_where(b, is_same_infinity, 0, ir_exp(b, ir_sub(b, low[0], sum[0])));
  sum[1] = ir_add(b, sum[1], ir_mul(b, ratio, plus(b, low[1], 1)));
}

/* ---- Extremes ---- */

/* Picks one of two (value, position) pairs.  */
static Value extreme_block(Builder *b, Prim combiner, DType dtype, DType position) {
  Value in[4], block = ir_scalar_block(b, (DType[]){dtype, position, dtype, position}, 4, in);
  Value wins = ir_binary(b, combiner == PRIM_MAX ? PRIM_GT : PRIM_LT, in[0], in[2]);
  Value is_tied = ir_eq(b, in[0], in[2]);
  if (dtype_is(dtype, KIND_FLOAT)) {
    Value first_is_nan = is_nan(b, in[0]), second_is_nan = is_nan(b, in[2]);
    wins = ir_or(b, wins, ir_and(b, first_is_nan, ir_not(b, second_is_nan)));
    is_tied = ir_or(b, is_tied, ir_and(b, first_is_nan, second_is_nan));
  }
  wins = ir_or(b, wins, ir_and(b, is_tied, ir_lt(b, in[1], in[3])));
  Value picked[] = {ir_select(b, wins, in[0], in[2]), ir_select(b, wins, in[1], in[3])};
  return ir_block_end(b, block, picked, 2);
}

Located reduce_extreme(Builder *b, Prim combiner, Value x, int axis) {
  Value positions = axis_positions(b, shape_of(b, x), axis), found[2];
  DType dtype = dtype_of(b, x), position = dtype_of(b, positions);
  Value initial[] = {ir_identity(b, combiner, dtype), ir_identity(b, PRIM_MIN, position)};
  Value body = extreme_block(b, combiner, dtype, position);
  ir_reduce_many(b, (Value[]){x, positions}, initial, 2, DIMS(axis), body, found);
  return (Located){found[0], found[1]};
}

/* ---- Scans ---- */

/* Each window ends at its own element. XLA knows this form, and makes it a tree of short scans. It
 * crashes on such a window over two operands, so the scans of pairs below do without. */
Value scan(Builder *b, Prim combiner, Value x, int axis) {
  int64_t length = size_of(b, x, axis);
  if (length <= 1) return x;
  Window window = {.sizes = dims_replace(dims_filled(rank_of(b, x), 1), axis, length),
                   .pad_low = dims_replace(dims_filled(rank_of(b, x), 0), axis, length - 1)};
  return ir_reduce_window(b, combiner, x, &window);
}

Value running_count(Builder *b, Value mask, int axis) {
  return scan(b, PRIM_ADD, ir_convert(b, mask, position_dtype(size_of(b, mask, axis))), axis);
}

/* Each pass doubles how far back the sums reach. */
Value scan_logsumexp(Builder *b, Value x, int axis) {
  Dims shape = shape_of(b, x);
  int64_t length = shape.at[axis];
  DType index = position_dtype(length);
  int passes = 0;
  while (length > (int64_t)1 << passes) passes++;
  Value nothing[] = {ir_like(b, x, -INFINITY), ir_like(b, x, 0)};
  Value sums[] = {x, ir_expand(b, nothing[1], shape)}, earlier[2], starts[TT_MAX_RANK];
  Loop loop = ir_for(b, passes, sums, 2);
  for (int i = 0; i < shape.count; i++) starts[i] = ir_int(b, index, 0);
  Value reach = ir_shl(b, ir_int(b, index, 1), ir_convert(b, loop.step, index));
  starts[axis] = ir_sub(b, ir_int(b, index, length), reach);
  for (int i = 0; i < 2; i++)
    earlier[i] =
        ir_dynamic_slice(b, ir_pad_axis(b, sums[i], nothing[i], axis, length, 0), starts, shape);
  add_exponentials(b, sums, earlier);
  ir_end_for(b, &loop);
  return ir_add(b, sums[0], ir_log1p(b, sums[1]));
}

/* The barrier keeps XLA from computing x twice, with roundings that might not compare equal. */
Located scan_extreme(Builder *b, Prim combiner, Value x, int axis) {
  Value settled;
  ir_barrier(b, &x, 1, &settled);
  Value extremes = scan(b, combiner, settled, axis);
  Value is_record = ir_or(b, ir_eq(b, settled, extremes), is_nan(b, settled));
  Value records = keep_where(b, is_record, axis_positions(b, shape_of(b, x), axis));
  return (Located){extremes, scan(b, PRIM_MAX, records, axis)};
}
