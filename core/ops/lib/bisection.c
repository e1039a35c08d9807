#include "ops/lib/bisection.h"

/* The first steps find the exponent, by trying the upper bound times each of these. */
static const double shrinks[] = {0x1p-512, 0x1p-256, 0x1p-128, 0x1p-64, 0x1p-32,
                                 0x1p-16,  0x1p-8,   0x1p-4,   0x1p-2,  0x1p-1};
enum { SINGLE_EXPONENT_STEPS = 7 };

void begin_bisection(Builder *b, Bisection *search, Value most) {
  DType dtype = dtype_of(b, most);
  int count = dtype == TT_F64 ? COUNT_OF(shrinks) : SINGLE_EXPONENT_STEPS;
  Value table = ir_literal(b, TT_F64, DIMS(count), shrinks + COUNT_OF(shrinks) - count);
  table = ir_convert(b, table, dtype);
  Value *bounds = search->bounds;
  bounds[0] = ir_full(b, dtype, shape_of(b, most), 0);
  bounds[1] = most;
  search->loop = ir_for(b, count - ilogb(dtype_epsilon(dtype)), bounds, 2);
  Value step = search->loop.step, shrink = ir_dynamic_slice(b, table, &step, DIMS(1));
  search->trial = ir_select(b, is_below(b, step, count), ir_mul(b, bounds[1], shrink),
                            times(b, ir_add(b, bounds[0], bounds[1]), 0.5));
}

void end_bisection(Builder *b, Bisection *search, Value is_too_high) {
  Value trial = search->trial, *bounds = search->bounds;
  is_too_high = ir_and(b, is_too_high, is_above(b, trial, 0));
  bounds[0] = ir_select(b, is_too_high, bounds[0], trial);
  bounds[1] = ir_select(b, is_too_high, trial, bounds[1]);
  ir_end_for(b, &search->loop);
}

/* ---- The values of a band ---- */

/* For each of a row of limits, how many eigenvalues of sign * band are below it. By Sylvester's law
 * of inertia, that is how many pivots are negative once the limit is taken from the diagonal. */
static Value count_below(Builder *b, Band band, Value signs, Value limits) {
  DType dtype = dtype_of(b, limits);
  Value before = shifted_down(b, band.beside, 1);
  Value state[] = {ir_full(b, dtype, shape_of(b, limits), 1),
                   ir_full(b, TT_I32, shape_of(b, limits), 0)};
  Loop loop = ir_for(b, row_count(b, before), state, COUNT_OF(state));
  Value link = row_at(b, before, loop.step);
  /* A link's square might underflow. After a pivot of zero comes -inf, which does no harm. */
  Value taken = keep_where(b, differs_from(b, link, 0), ir_mul(b, link, ir_div(b, link, state[0])));
  Value pivot =
      ir_sub(b, ir_sub(b, ir_mul(b, signs, row_at(b, band.diagonal, loop.step)), limits), taken);
  state[1] = ir_add(b, state[1], ir_convert(b, is_below(b, state[0], 0), TT_I32));
  state[0] = replace_where(b, is_equal_to(b, pivot, 0), 0, pivot); /* never -0 */
  ir_end_for(b, &loop);
  return ir_add(b, state[1], ir_convert(b, is_below(b, state[0], 0), TT_I32));
}

/* The eigenvalues of sign * band that have these places in ascending order, and are not negative.
 */
static Value values_at(Builder *b, Band band, Value signs, Value places) {
  enum { ABOVE_ALL = 32 }; /* for a normalized band */
  Dims shape = DIMS(size_of(b, band.diagonal, BATCH_AXIS), 1, column_count(b, places));
  Bisection search;
  begin_bisection(b, &search, ir_full(b, dtype_of(b, signs), shape, ABOVE_ALL));
  end_bisection(b, &search, ir_gt(b, count_below(b, band, signs, search.trial), places));
  Value is_finite = ir_and(b, ir_is_finite(b, band.diagonal), ir_is_finite(b, band.beside));
  is_finite = ir_reduce_keepdim(b, PRIM_AND, is_finite, DIMS(ROW_AXIS));
  return replace_where(b, ir_not(b, is_finite), NAN, search.bounds[0]);
}

Value tridiagonal_values(Builder *b, Band band) {
  Value scale;
  band = normalized_band(b, band, &scale);
  Value one = ir_like(b, scale, 1), places = transpose_of(b, row_numbers(b, band.diagonal));
  Value is_negative =
      ir_lt(b, places, count_below(b, band, one, zero_stack(b, scale, dtype_of(b, scale), 1, 1)));
  Value signs = replace_where(b, is_negative, -1, one);
  Value mirrored = ir_sub(b, ir_int(b, TT_I32, column_count(b, places) - 1), places);
  Value sizes = values_at(b, band, signs, ir_select(b, is_negative, mirrored, places));
  return ir_mul(b, transpose_of(b, ir_mul(b, signs, sizes)), scale);
}

/* With a diagonal of zeros, and the band's two lines interleaved beside it, a tridiagonal matrix
 * has the singular values and their negatives for its eigenvalues. */
Value bidiagonal_values(Builder *b, Band band) {
  Value scale;
  band = normalized_band(b, band, &scale);
  int64_t size = row_count(b, band.diagonal);
  Dims shape = DIMS(size_of(b, scale, BATCH_AXIS), 2 * size, 1);
  Value pairs = ir_concat(b, (Value[]){band.diagonal, band.beside}, 2, COLUMN_AXIS);
  Band doubled = {ir_full(b, dtype_of(b, scale), shape, 0), ir_reshape(b, pairs, shape)};
  Value places = ir_sub(b, ir_int(b, TT_I32, 2 * size - 1), transpose_of(b, row_numbers(b, pairs)));
  return ir_mul(b, transpose_of(b, values_at(b, doubled, ir_like(b, scale, 1), places)), scale);
}
