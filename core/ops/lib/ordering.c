#include "ops/lib/ordering.h"

#include "ops/lib/indices.h"
#include "ops/lib/maths.h"

/* Up to this many boundaries, comparing with all of them beats the gathers of a bisection. */
enum { LONGEST_LINEAR_SEARCH = 128 };

Value sorts_before(Builder *b, Value x, Value y) {
  if (!has_kind(b, x, KIND_FLOAT)) return ir_lt(b, x, y);
  return ir_and(b, ir_not(b, ir_ge(b, x, y)), ir_eq(b, x, x));
}

/* Sorts one or two operands by the first. */
static void sort_by_first(Builder *b, const Value *xs, int count, int axis, bool is_descending,
                          Value *out_sorted) {
  DType key = dtype_of(b, xs[0]), other = dtype_of(b, xs[count - 1]);
  Value in[4], block = ir_scalar_block(b, (DType[]){key, key, other, other}, 2 * count, in);
  Value is_before = sorts_before(b, in[is_descending], in[!is_descending]);
  ir_sort(b, xs, count, axis, ir_block_end(b, block, &is_before, 1), out_sorted);
}

Value sort_values(Builder *b, Value x, int axis) {
  Value sorted;
  sort_by_first(b, &x, 1, axis, false, &sorted);
  return sorted;
}

Located sort_located(Builder *b, Value x, int axis, bool is_descending) {
  Value sorted[2], positions = axis_positions(b, shape_of(b, x), axis);
  sort_by_first(b, (Value[]){x, positions}, 2, axis, is_descending, sorted);
  return (Located){sorted[0], sorted[1]};
}

Located top_located(Builder *b, Value x, int axis, int64_t k, bool wants_largest) {
  DType dtype = dtype_of(b, x);
  if (dtype_opmath(dtype) != TT_F32 || !wants_largest || k == 0 || numel_of(b, x) == 0) {
    Located all = sort_located(b, x, axis, wants_largest);
    return (Located){ir_narrow(b, all.values, axis, 0, k), ir_narrow(b, all.positions, axis, 0, k)};
  }
  int last = rank_of(b, x) - 1;
  Value keys = ir_move_axis(b, ir_convert(b, x, TT_F32), axis, last);
  /* XLA ranks a NaN whose sign bit is set below everything. */
  keys = replace_where(b, is_nan(b, keys), NAN, keys);
  Located top;
  ir_top_k(b, keys, k, &top.values, &top.positions);
  return (Located){ir_convert(b, ir_move_axis(b, top.values, last, axis), dtype),
                   ir_move_axis(b, top.positions, last, axis)};
}

/* A NaN value goes after everything, as on the CPU. */
static Value goes_after(Builder *b, Value value, Value boundary, bool is_right) {
  return ir_or(b, ir_binary(b, is_right ? PRIM_GE : PRIM_GT, value, boundary), is_nan(b, value));
}

static Value bisect(Builder *b, Value sorted, Value values, bool is_right) {
  int last = rank_of(b, sorted) - 1;
  int64_t length = size_of(b, sorted, last);
  DType dtype = position_dtype(2 * length);
  int steps = 0;
  while (length >> steps) steps++;
  Value one = ir_int(b, dtype, 1);
  Value bounds[] = {ir_full(b, dtype, shape_of(b, values), 0),
                    ir_full(b, dtype, shape_of(b, values), (double)length)};
  Loop loop = ir_for(b, steps, bounds, 2);
  Value middle = ir_shr(b, ir_add(b, bounds[0], bounds[1]), one);
  Value boundary = last ? ir_take_along(b, sorted, last, middle) : ir_take(b, sorted, 0, middle);
  Value is_after = goes_after(b, values, boundary, is_right);
  bounds[0] = ir_select(b, is_after, ir_min(b, ir_add(b, middle, one), bounds[1]), bounds[0]);
  bounds[1] = ir_select(b, is_after, bounds[1], middle);
  ir_end_for(b, &loop);
  return bounds[0];
}

/* A bisection of 8 steps with no loop. Each step looks among only the boundaries that it could
 * reach, which are few enough for a TPU to need no gather. */
static Value bisect_by_levels(Builder *b, Value sorted, Value values, bool is_right) {
  int64_t length = numel_of(b, sorted);
  Value path = ir_full(b, TT_I32, shape_of(b, values), 0); /* the result's leading bits */
  for (int64_t half = LONGEST_LINEAR_SEARCH; half; half /= 2) {
    Value level = ir_slice(b, sorted, DIMS(half - 1), DIMS(length), DIMS(2 * half));
    Value exists = ir_lt(b, path, ir_int(b, TT_I32, numel_of(b, level)));
    Value is_after = goes_after(b, values, ir_take(b, level, 0, path), is_right);
    path = ir_add(b, ir_add(b, path, path), ir_convert(b, ir_and(b, exists, is_after), TT_I32));
  }
  return path;
}

Value search_sorted(Builder *b, Value sorted, Value values, bool is_right) {
  int64_t length = size_of(b, sorted, -1);
  if (rank_of(b, sorted) == 1 && length > LONGEST_LINEAR_SEARCH &&
      length / 2 < LONGEST_LINEAR_SEARCH)
    return bisect_by_levels(b, sorted, values, is_right);
  if (length > LONGEST_LINEAR_SEARCH) return bisect(b, sorted, values, is_right);
  int rank = rank_of(b, values);
  if (rank_of(b, sorted) > 1) sorted = ir_unsqueeze(b, sorted, rank - 1);
  return count_true(b, goes_after(b, ir_unsqueeze(b, values, rank), sorted, is_right), DIMS(rank));
}

Value is_among(Builder *b, Value x, Value vector) {
  int rank = rank_of(b, x);
  if (numel_of(b, vector) <= LONGEST_LINEAR_SEARCH)
    return ir_reduce(b, PRIM_OR, ir_eq(b, ir_unsqueeze(b, x, rank), vector), DIMS(rank));
  Value sorted = sort_values(b, vector, 0);
  return ir_eq(b, x, ir_take(b, sorted, 0, bisect(b, sorted, x, false)));
}

Value differs_from_previous(Builder *b, Value x, int axis) {
  int64_t pairs = size_of(b, x, axis) - 1;
  if (pairs < 0) return ir_convert(b, x, TT_BOOL);
  Value differs = ir_ne(b, ir_narrow(b, x, axis, 1, pairs), ir_narrow(b, x, axis, 0, pairs));
  return ir_pad_axis(b, differs, ir_int(b, TT_BOOL, true), axis, 1, 0);
}
