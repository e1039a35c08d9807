/* The band is cut into blocks of one column, whose vectors are known. Each level then merges all
 * pairs of neighbours, by solving their secular equations and multiplying the vectors.
 *
 * The levels are passes of a loop, so they share one shape and tell blocks apart by masks. To waste
 * less, the lower levels of a large band run on pieces of it, as a batch.
 *
 * A block of a bidiagonal band lacks its last row, which is what a merge adds. So it has a null
 * vector, and keeps that in its last place. */
#include "ops/lib/merging.h"

#include "ops/lib/ordering.h"
#include "ops/lib/secular.h"

/* What the loop carries. The vectors are in rows. ENDS has each right vector's elements in the
 * first and the last column of its block. Only a bidiagonal band has LEFT. */
enum { IS_SOLVED, VALUES, ENDS, RIGHT, LEFT, CARRIED_COUNT };

/* For each place, the pair of blocks that it is in. */
typedef struct Pairs {
  Value start, seam, last; /* the seam is the last place of the first block */
  Value is_early;          /* in the first block */
  Value is_merged;         /* false for a block that is left over */
} Pairs;

static Pairs pairs_of(Builder *b, Value values, Value width) {
  Value places = ir_iota(b, TT_I32, shape_of(b, values), ROW_AXIS);
  double end = (double)row_count(b, values) - 1;
  Value start = ir_sub(b, places, ir_rem(b, places, times(b, width, 2)));
  Value seam = plus(b, ir_add(b, start, width), -1);
  return (Pairs){start, at_most(b, seam, end), at_most(b, ir_add(b, seam, width), end),
                 ir_le(b, places, seam), is_below(b, seam, end)};
}

/* The new vectors in terms of the old. */
typedef SecularSolution Merge(Builder *b, Band band, Pairs pairs, Value values, Value ends);

/* A place that takes no part is a problem by itself, whose answer is not used. */
static SecularSolution solve_where(Builder *b, Secular secular, Value takes_part) {
  Value places = row_numbers(b, secular.poles);
  secular.problems = ir_select(b, takes_part, secular.problems, ir_not(b, places));
  SecularSolution solution = solve_secular(b, secular);
  Value identity = identity_stack(b, secular.poles, row_count(b, places), row_count(b, places));
  return (SecularSolution){ir_select(b, takes_part, solution.values, secular.poles),
                           solution.left ? ir_select(b, takes_part, solution.left, identity) : 0,
                           ir_select(b, takes_part, solution.right, identity),
                           ir_or(b, solution.is_solved, ir_not(b, takes_part))};
}

/* The elements of the right vectors next to the seam, times what joins them on each side. */
static Value weights_at_seam(Builder *b, Pairs pairs, Value ends, Value early, Value late) {
  return ir_select(b, pairs.is_early, ir_mul(b, early, ir_narrow(b, ends, COLUMN_AXIS, 1, 1)),
                   ir_mul(b, late, ir_narrow(b, ends, COLUMN_AXIS, 0, 1)));
}

static SecularSolution merge_tridiagonal(Builder *b, Band band, Pairs pairs, Value values,
                                         Value ends) {
  Value link = reorder_rows(b, band.beside, pairs.seam), root = ir_sqrt(b, ir_abs(b, link));
  Value weights = weights_at_seam(b, pairs, ends, root, copy_sign(b, root, link));
  return solve_where(b, (Secular){values, weights, pairs.start}, pairs.is_merged);
}

/* The two null vectors are first rotated so that the new row has no part of the second. */
static SecularSolution merge_bidiagonal(Builder *b, Band band, Pairs pairs, Value values,
                                        Value ends) {
  Value weights = weights_at_seam(b, pairs, ends, reorder_rows(b, band.diagonal, pairs.seam),
                                  reorder_rows(b, band.beside, pairs.seam));
  Value early = reorder_rows(b, weights, pairs.seam), late = reorder_rows(b, weights, pairs.last);
  Value larger = ir_max(b, ir_abs(b, early), ir_abs(b, late)), is_zero = is_equal_to(b, larger, 0);
  early = replace_where(b, is_zero, 1, ir_div(b, early, larger));
  late = replace_where(b, is_zero, 0, ir_div(b, late, larger));
  Value length = ir_sqrt(b, ir_add(b, square_of(b, early), square_of(b, late)));
  Value cosine = ir_div(b, early, length), sine = ir_div(b, late, length);

  Value places = row_numbers(b, values), is_seam = ir_eq(b, places, pairs.seam);
  Value is_null = ir_eq(b, places, pairs.last);
  weights = ir_select(b, is_seam, ir_mul(b, length, larger), weights);
  SecularSolution solution = solve_where(b, (Secular){values, weights, pairs.start, is_seam},
                                         ir_and(b, pairs.is_merged, ir_not(b, is_null)));
  Value columns = column_numbers(b, solution.right),
        share = column_picked(b, solution.right, pairs.seam);
  Value of_early = ir_select(b, is_null, ir_neg(b, sine), ir_mul(b, share, cosine));
  Value of_late = ir_select(b, is_null, cosine, ir_mul(b, share, sine));
  Value rotated = ir_select(b, ir_eq(b, columns, pairs.seam), of_early,
                            ir_select(b, ir_eq(b, columns, pairs.last), of_late, solution.right));
  solution.right = ir_select(b, pairs.is_merged, rotated, solution.right);
  return solution;
}

/* Merges blocks of this width, until each matrix of the batch is one block. */
static void merge_levels(Builder *b, Merge *merge, Band band, Value *carried, int count,
                         int64_t width) {
  int levels = 0;
  while (width << levels < row_count(b, band.diagonal)) levels++;
  Loop loop = ir_for(b, levels, carried, count);
  Pairs pairs = pairs_of(b, carried[VALUES], ir_shl(b, ir_int(b, TT_I32, width), loop.step));
  SecularSolution solution = merge(b, band, pairs, carried[VALUES], carried[ENDS]);
  Value is_outer = ir_eq(b, pairs.is_early, is_equal_to(b, column_numbers(b, carried[ENDS]), 0));
  Value ends = keep_where(b, ir_or(b, is_outer, ir_not(b, pairs.is_merged)), carried[ENDS]);
  carried[IS_SOLVED] = ir_and(b, carried[IS_SOLVED], solution.is_solved);
  carried[VALUES] = solution.values;
  carried[ENDS] = ir_matmul_exact(b, solution.right, ends);
  carried[RIGHT] = ir_matmul_exact(b, solution.right, carried[RIGHT]);
  if (count > LEFT) carried[LEFT] = ir_matmul_exact(b, solution.left, carried[LEFT]);
  ir_end_for(b, &loop);
}

/* ---- Pieces ---- */

/* Each loop works on a quarter as many pieces as the one before. Loops cost time to compile. */
enum { PIECES_JOINED = 4 };

static int64_t first_piece_count(const Builder *b, Band band) {
  int64_t size = row_count(b, band.diagonal);
  double work = (double)numel_of(b, band.diagonal) * (double)size;
  return work > 0x1p21 ? PIECES_JOINED * PIECES_JOINED : work > 0x1p15 ? PIECES_JOINED : 1;
}

static Value in_pieces(Builder *b, Value x, int64_t length) {
  int64_t columns = column_count(b, x);
  return ir_reshape(b, x, DIMS(numel_of(b, x) / length / columns, length, columns));
}

/* Puts neighbouring matrices of the batch along the diagonal of one of this size. */
static Value block_diagonal(Builder *b, Value x, int64_t size) {
  int64_t width = row_count(b, x), count = size / width, batch = size_of(b, x, BATCH_AXIS) / count;
  Value spread =
      ir_broadcast(b, in_pieces(b, x, size), DIMS(batch, size, count, width), DIMS(0, 1, 3));
  x = ir_reshape(b, spread, DIMS(batch, size, size));
  Value divisor = ir_int(b, TT_I32, width);
  return keep_where(
      b, ir_eq(b, ir_div(b, row_numbers(b, x), divisor), ir_div(b, column_numbers(b, x), divisor)),
      x);
}

static void merge_all(Builder *b, Merge *merge, Band band, int64_t pieces, Value *carried,
                      int count) {
  int64_t size = row_count(b, band.diagonal), width = 1;
  DType dtype = dtype_of(b, band.diagonal);
  Dims shape = shape_of(b, band.diagonal);
  carried[IS_SOLVED] = ir_full(b, TT_BOOL, shape, 1);
  carried[ENDS] = ir_full(b, dtype, dims_replace(shape, COLUMN_AXIS, 2), 1);
  carried[RIGHT] = carried[LEFT] = ir_full(b, dtype, DIMS(dims_product(shape), 1, 1), 1);
  for (; pieces; pieces /= PIECES_JOINED) {
    int64_t length = size / pieces;
    for (int i = 0; i < count; i++)
      carried[i] = (i < RIGHT ? in_pieces : block_diagonal)(b, carried[i], length);
    Band cut = {in_pieces(b, band.diagonal, length), in_pieces(b, band.beside, length)};
    merge_levels(b, merge, cut, carried, count, width);
    width = length;
  }
}

/* Scales the band as secular.h asks, and lengthens it to whole pieces. What is added is joined to
 * nothing, and its values are well above all others. */
static Band prepared(Builder *b, Band band, int64_t least, int64_t pieces) {
  Value scale;
  band = normalized_band(b, band, &scale);
  int64_t missing = (least + pieces - 1) / pieces * pieces - row_count(b, band.diagonal);
  Value sums = ir_add(b, ir_add(b, ir_abs(b, band.diagonal), ir_abs(b, band.beside)),
                      ir_abs(b, shifted_down(b, band.beside, 1)));
  Value high = plus(b, ir_reduce_keepdim(b, PRIM_MAX, sums, DIMS(ROW_AXIS)), 2);
  high = ir_expand(b, high, dims_replace(shape_of(b, high), ROW_AXIS, missing));
  Value diagonal = ir_concat(b, (Value[]){band.diagonal, high}, 2, ROW_AXIS);
  double units = 1 / dtype_epsilon(dtype_of(b, scale));
  return (Band){times(b, diagonal, units),
                times(b, resized(b, band.beside, row_count(b, diagonal), 1), units)};
}

static Value lowest_places(Builder *b, Value values, int64_t count) {
  return ir_narrow(b, sort_located(b, values, ROW_AXIS, false).positions, ROW_AXIS, 0, count);
}

static Value as_columns(Builder *b, Value vectors, Value order) {
  int64_t size = row_count(b, order);
  return transpose_of(b, resized(b, reorder_rows(b, vectors, order), size, size));
}

static Value has_unsolved(Builder *b, Value is_solved) {
  return ir_not(b, ir_reduce_keepdim(b, PRIM_AND, is_solved, DIMS(ROW_AXIS)));
}

BandVectors tridiagonal_vectors(Builder *b, Band band) {
  int64_t size = row_count(b, band.diagonal), pieces = first_piece_count(b, band);
  band = prepared(b, band, size, pieces);
  /* A merge adds z z', which puts the link's size back on the diagonal at both sides. */
  Value links = ir_abs(b, band.beside), carried[CARRIED_COUNT];
  carried[VALUES] = ir_sub(b, band.diagonal, ir_add(b, links, shifted_down(b, links, 1)));
  merge_all(b, merge_tridiagonal, band, pieces, carried, LEFT);
  return (BandVectors){
      .right = as_columns(b, carried[RIGHT], lowest_places(b, carried[VALUES], size)),
      .has_failed = has_unsolved(b, carried[IS_SOLVED])};
}

/* The last row is never added, so it must be padding. Its column is then exactly the null vector.
 */
BandVectors bidiagonal_vectors(Builder *b, Band band) {
  int64_t size = row_count(b, band.diagonal), pieces = first_piece_count(b, band);
  band = prepared(b, band, size + 1, pieces);
  int64_t padded = row_count(b, band.diagonal);
  Value carried[CARRIED_COUNT];
  carried[VALUES] = zero_stack(b, band.diagonal, dtype_of(b, band.diagonal), padded, 1);
  merge_all(b, merge_bidiagonal, band, pieces, carried, CARRIED_COUNT);
  Value order = ir_reverse(b, lowest_places(b, resized(b, carried[VALUES], padded - 1, 1), size),
                           DIMS(ROW_AXIS));
  return (BandVectors){as_columns(b, carried[LEFT], order), as_columns(b, carried[RIGHT], order),
                       has_unsolved(b, carried[IS_SOLVED])};
}
