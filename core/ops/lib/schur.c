/* The stages, shifts and tests are those of LAPACK's geev for small matrices, so that eigenvalues
 * tend to come in its order. */
#include "ops/lib/schur.h"

#include "ops/lib/reducing.h"
#include "ops/lib/reflectors.h"

enum { MAX_BALANCING_SWEEPS = 100, SWEEPS_PER_ROW = 30, SWEEPS_UNTIL_ODD_SHIFT = 10 };

/* How many rows a step of a sweep changes. */
enum { BULGE_ROWS = 3 };

/* matrix = basis * original * adjoint(basis). The basis is zero if no one wants it. */
typedef struct Similar {
  Value matrix, basis;
} Similar;

static Value as_complex(Builder *b, Value x) {
  return ir_convert(b, x, dtype_complex(dtype_real(dtype_of(b, x))));
}

/* ---- Preparation ---- */

/* The power of two that brings a column's length nearest to its row's, if that is a clear gain. */
static Value balancing_factor(Builder *b, Value column, Value row) {
  Value fourths =
      times(b, plus(b, ir_sub(b, ir_log(b, row), ir_log(b, column)), -M_LN2), M_LOG2E / 2);
  Value factor = ir_pow(b, ir_like(b, row, 2), ir_ceil(b, fourths));
  Value after = ir_add(b, ir_mul(b, column, factor), ir_div(b, row, factor));
  return ir_select(b, ir_lt(b, after, times(b, ir_add(b, column, row), 0.95)), factor,
                   ir_like(b, row, 1));
}

/* Gives inverse(D) x D for a diagonal D, whose elements are the vector `out_weights`. */
static Value balanced(Builder *b, Value x, Value *out_weights) {
  enum { GOES_ON, MATRIX, WEIGHTS, COUNT };
  Value ones = plus(b, zero_stack(b, x, dtype_real(dtype_of(b, x)), row_count(b, x), 1), 1);
  Value state[COUNT] = {ir_int(b, TT_BOOL, true), x, ones};
  Loop sweeps = ir_for_while(b, MAX_BALANCING_SWEEPS, state, COUNT);
  state[GOES_ON] = ir_int(b, TT_BOOL, false);
  Loop loop = ir_for(b, row_count(b, x), state, COUNT);
  Value row = transpose_of(b, row_at(b, state[MATRIX], loop.step));
  Value factor = balancing_factor(b, column_norms(b, column_at(b, state[MATRIX], loop.step)),
                                  column_norms(b, row));
  Value factors = replace_where(b, ir_ne(b, row_numbers(b, x), loop.step), 1, factor);
  state[GOES_ON] = ir_or(b, state[GOES_ON], any_of(b, differs_from(b, factor, 1)));
  state[MATRIX] = scaled_by(b, state[MATRIX], ir_div(b, transpose_of(b, factors), factors));
  state[WEIGHTS] = ir_mul(b, state[WEIGHTS], factors);
  ir_end_for(b, &loop);
  ir_end_for(b, &sweeps);
  *out_weights = state[WEIGHTS];
  return state[MATRIX];
}

static Value reflect_columns(Builder *b, Reflector reflector, Value x) {
  return adjoint_of(b, reflect(b, reflector, adjoint_of(b, x), true));
}

static Similar hessenberg_form(Builder *b, Value x, bool wants_basis) {
  int64_t size = row_count(b, x);
  Value state[] = {x, wants_basis ? identity_stack(b, x, size, size) : 0}, head;
  Loop loop = ir_for(b, size - 2, state, 1 + wants_basis);
  Reflector by = reflector_for(b, column_at(b, state[0], loop.step), plus(b, loop.step, 1), &head);
  state[0] = reflect_columns(b, by, reflect(b, by, state[0], true));
  if (wants_basis) state[1] = reflect(b, by, state[1], true);
  ir_end_for(b, &loop);
  Value is_kept = ir_le(b, row_numbers(b, x), plus(b, column_numbers(b, x), 1));
  return (Similar){keep_where(b, is_kept, state[0]), state[1]};
}

/* ---- The 2 x 2 blocks along the diagonal ---- */

/* Row k holds the block that ends in row k. */
typedef struct Blocks {
  Value first, above, below, last;
} Blocks;

static Value subdiagonal_of(Builder *b, Value x) {
  return shifted_down(b, diagonal_of(b, shifted_down(b, x, -1)), 1);
}

static Blocks blocks_of(Builder *b, Value x) {
  Value diagonal = diagonal_of(b, x);
  return (Blocks){shifted_down(b, diagonal, 1), subdiagonal_of(b, transpose_of(b, x)),
                  subdiagonal_of(b, x), diagonal};
}

static Blocks block_ending_at(Builder *b, Blocks all, Value row) {
  return (Blocks){row_picked(b, all.first, row), row_picked(b, all.above, row),
                  row_picked(b, all.below, row), row_picked(b, all.last, row)};
}

/* A block's eigenvalues, less its last element. They are complex. */
typedef struct Offsets {
  Value far, near;
} Offsets;

static Offsets eigenvalue_offsets(Builder *b, Blocks block) {
  Value gap = times(b, ir_sub(b, block.first, block.last), 0.5);
  Value sides = ir_add(b, pivot_size(b, block.above), pivot_size(b, block.below));
  Value scale = nonzero_or_one(b, ir_add(b, pivot_size(b, gap), sides));
  gap = divided_by(b, gap, scale);
  Value product = ir_mul(b, divided_by(b, block.above, scale), divided_by(b, block.below, scale));
  Value root = ir_sqrt(b, as_complex(b, ir_add(b, square_of(b, gap), product)));
  gap = as_complex(b, gap);
  Value cancels = is_below(b, ir_real(b, ir_mul(b, conjugate_of(b, gap), root)), 0);
  Value far = ir_select(b, cancels, ir_sub(b, gap, root), ir_add(b, gap, root));
  Value near = ir_neg(b, ir_div(b, as_complex(b, product), nonzero_or_one(b, far)));
  return (Offsets){scaled_by(b, far, scale), scaled_by(b, near, scale)};
}

/* Ahues and Tisseur's test, for the element below each block's diagonal. */
static Value is_negligible(Builder *b, Blocks blocks) {
  double epsilon = dtype_epsilon(dtype_of(b, blocks.last));
  double least = dtype_tiny(dtype_of(b, blocks.last)) / epsilon;
  Value below = pivot_size(b, blocks.below), above = pivot_size(b, blocks.above);
  Value last = pivot_size(b, blocks.last);
  Value gap = pivot_size(b, ir_sub(b, blocks.first, blocks.last));
  Value scale = ir_add(b, ir_max(b, below, above), ir_max(b, last, gap));
  Value bound = at_least(b, times(b, ir_mul(b, last, ir_div(b, gap, scale)), epsilon), least);
  Value is_harmless = ir_le(b, ir_mul(b, below, ir_div(b, above, scale)), bound);
  Value is_small = ir_le(b, below, times(b, ir_add(b, pivot_size(b, blocks.first), last), epsilon));
  return ir_or(b, is_at_most(b, below, least), ir_and(b, is_small, is_harmless));
}

/* ---- QR sweeps ---- */

/* The lowest run of rows that is still coupled, ends included. Both are zero if there is none. */
typedef struct Span {
  Value top, bottom;
} Span;

static Value last_marked(Builder *b, Value mask) {
  return ir_reduce_keepdim(b, PRIM_MAX, keep_where(b, mask, row_numbers(b, mask)), DIMS(ROW_AXIS));
}

/* A real matrix may keep blocks of two rows. */
static Span open_span(Builder *b, Value is_split, bool is_real) {
  Value is_open = ir_not(b, is_split);
  if (is_real) is_open = ir_and(b, is_open, shifted_down(b, is_open, 1));
  Value bottom = last_marked(b, is_open);
  return (Span){last_marked(b, ir_and(b, is_split, ir_le(b, row_numbers(b, is_split), bottom))),
                bottom};
}

/* Wilkinson's, or an arbitrary one that breaks a cycle. */
static Value shift_for(Builder *b, Blocks blocks, Span span, Value is_stuck) {
  Blocks corner = block_ending_at(b, blocks, span.bottom);
  Value previous = row_picked(b, blocks.below, plus(b, span.bottom, -1));
  Value size = ir_add(b, pivot_size(b, corner.below), pivot_size(b, previous));
  Value odd = ir_complex(b, times(b, size, 0.75), times(b, size, sqrt(0.4375)));
  return ir_add(b, as_complex(b, corner.last),
                ir_select(b, is_stuck, odd, eigenvalue_offsets(b, corner).near));
}

/* The direction of the first column of H - shift. A real H takes the conjugate shift in the same
 * sweep, and so stays real. */
static Value first_column(Builder *b, Blocks blocks, Span span, Value shift) {
  Blocks corner = block_ending_at(b, blocks, plus(b, span.top, 1));
  Value offset = ir_sub(b, as_complex(b, corner.first), shift);
  if (has_kind(b, corner.first, KIND_COMPLEX))
    return resized(b, ir_concat(b, (Value[]){offset, corner.below}, 2, ROW_AXIS), BULGE_ROWS, 1);
  Value distance = ir_abs(b, offset), scale = ir_add(b, distance, ir_abs(b, corner.below));
  Value below = ir_div(b, corner.below, scale);
  Value trace = ir_add(b, ir_real(b, offset), ir_sub(b, corner.last, ir_real(b, shift)));
  Value parts[] = {
      ir_add(b, ir_mul(b, below, corner.above), ir_mul(b, distance, ir_div(b, distance, scale))),
      ir_mul(b, below, trace), ir_mul(b, below, row_picked(b, blocks.below, plus(b, span.top, 2)))};
  return ir_concat(b, parts, BULGE_ROWS, ROW_AXIS);
}

/* Moves the bulge from row j to the next. A matrix whose span lacks that row stays as it is. */
static Similar chase_bulge(Builder *b, Similar x, Value j, Span span, Value start) {
  Value zero = ir_int(b, TT_I32, 0), at_row[] = {zero, j, zero}, at_column[] = {zero, zero, j};
  Dims shape = shape_of(b, x.matrix), band = dims_replace(shape, ROW_AXIS, BULGE_ROWS);
  Value rows = ir_dynamic_slice(b, x.matrix, at_row, band), head;
  Value bulge = ir_select(b, ir_eq(b, j, span.top), start, column_at(b, rows, plus(b, j, -1)));
  Value is_due = ir_and(b, ir_ge(b, j, span.top), ir_lt(b, j, span.bottom));
  Reflector by = reflector_for(b, keep_where(b, is_due, bulge), zero, &head);
  Value is_cleared =
      ir_and(b, is_above(b, row_numbers(b, rows), 0), ir_lt(b, column_numbers(b, rows), j));
  rows = replace_where(b, is_cleared, 0, reflect(b, by, rows, true));
  x.matrix = ir_dynamic_update(b, x.matrix, rows, at_row);
  Value columns =
      ir_dynamic_slice(b, x.matrix, at_column, dims_replace(shape, COLUMN_AXIS, BULGE_ROWS));
  x.matrix = ir_dynamic_update(b, x.matrix, reflect_columns(b, by, columns), at_column);
  if (!x.basis) return x;
  rows = reflect(b, by, ir_dynamic_slice(b, x.basis, at_row, band), true);
  return (Similar){x.matrix, ir_dynamic_update(b, x.basis, rows, at_row)};
}

/* What the sweeps carry. AGE counts those since the span's bottom last moved. */
enum { IS_OPEN, BOTTOM, AGE, HESSENBERG, BASIS };

static void sweep(Builder *b, Value *state, bool has_basis, int64_t size) {
  Value x = state[HESSENBERG];
  Blocks blocks = blocks_of(b, x);
  Value is_split = is_negligible(b, blocks);
  Value is_under = ir_gt(b, row_numbers(b, x), column_numbers(b, x));
  state[HESSENBERG] = replace_where(b, ir_and(b, is_split, is_under), 0, x);
  Span span = open_span(b, is_split, has_kind(b, x, KIND_FLOAT));
  state[IS_OPEN] = any_of(b, is_above(b, span.bottom, 0));
  state[AGE] = plus(b, keep_where(b, ir_eq(b, span.bottom, state[BOTTOM]), state[AGE]), 1);
  state[BOTTOM] = span.bottom;
  Value turn = ir_rem(b, state[AGE], ir_int(b, TT_I32, SWEEPS_UNTIL_ODD_SHIFT));
  Value start = first_column(b, blocks, span, shift_for(b, blocks, span, is_equal_to(b, turn, 0)));
  Loop loop = ir_for(b, size - 1, &state[HESSENBERG], 1 + has_basis);
  Similar next = chase_bulge(b, (Similar){state[HESSENBERG], state[BASIS]}, loop.step, span, start);
  state[HESSENBERG] = next.matrix;
  state[BASIS] = next.basis;
  ir_end_for(b, &loop);
}

/* Triangular, but for a real matrix's blocks of two rows. Padding makes room for the last bulge. */
static Similar schur_form(Builder *b, Similar x, Value *out_has_failed) {
  int64_t size = row_count(b, x.matrix), padded = size + BULGE_ROWS - 1;
  Value zero = zero_stack(b, x.matrix, TT_I32, 1, 1);
  Value state[] = {ir_int(b, TT_BOOL, true), zero, zero, resized(b, x.matrix, padded, padded),
                   x.basis ? resized(b, x.basis, padded, padded) : 0};
  Loop loop = ir_for_while(b, SWEEPS_PER_ROW * (size + SWEEPS_UNTIL_ODD_SHIFT), state,
                           x.basis ? BASIS + 1 : BASIS);
  sweep(b, state, x.basis != 0, size);
  ir_end_for(b, &loop);
  *out_has_failed = state[IS_OPEN];
  return (Similar){resized(b, state[HESSENBERG], size, size),
                   x.basis ? resized(b, state[BASIS], size, size) : 0};
}

/* ---- Eigenvalues and vectors ---- */

/* The second row of each pair of complex eigenvalues becomes the conjugate of the first. */
static Value with_exact_pairs(Builder *b, Value x, Value values) {
  Value is_second = is_above(b, shifted_down(b, ir_imag(b, values), 1), 0);
  x = ir_select(b, is_second, conjugate_of(b, shifted_down(b, x, 1)), x);
  return ir_select(b, is_equal_to(b, ir_imag(b, values), 0), as_complex(b, ir_real(b, x)), x);
}

/* `closes` marks the second row of each block, which is where `cosine` and `sine` are too. */
static Value rotate_blocks(Builder *b, Value x, Value closes, Value cosine, Value sine) {
  Value before = shifted_down(b, x, 1);
  Value first = ir_add(b, ir_mul(b, conjugate_of(b, cosine), before), ir_mul(b, sine, x));
  Value second = ir_sub(b, ir_mul(b, cosine, x), ir_mul(b, sine, before));
  return ir_select(b, shifted_down(b, closes, -1), shifted_down(b, first, -1),
                   ir_select(b, closes, second, x));
}

/* Makes a real Schur form complex and triangular, and returns its eigenvalues. */
static Value split_blocks(Builder *b, Similar *x) {
  Blocks blocks = blocks_of(b, x->matrix);
  Offsets offsets = eigenvalue_offsets(b, blocks);
  Value closes = differs_from(b, blocks.below, 0), last = as_complex(b, blocks.last);
  Value values =
      ir_select(b, shifted_down(b, closes, -1), shifted_down(b, ir_add(b, last, offsets.far), -1),
                ir_add(b, last, keep_where(b, closes, offsets.near)));
  Value length = ir_abs(b, ir_complex(b, ir_abs(b, offsets.far), blocks.below));
  Value cosine = divided_by(b, offsets.far, length);
  Value sine = as_complex(b, ir_div(b, blocks.below, length));
  Value halfway = rotate_blocks(b, as_complex(b, x->matrix), closes, cosine, sine);
  x->matrix = adjoint_of(b, rotate_blocks(b, adjoint_of(b, halfway), closes, cosine, sine));
  if (x->basis) x->basis = rotate_blocks(b, as_complex(b, x->basis), closes, cosine, sine);
  return with_exact_pairs(b, values, values);
}

/* Back substitution for all eigenvalues at once. Equal ones are moved apart by a rounding, and
 * columns are scaled down as they grow. */
static Value triangular_eigenvectors(Builder *b, Value triangle, Value values) {
  int64_t size = row_count(b, triangle);
  double epsilon = dtype_epsilon(dtype_of(b, values));
  Value x = identity_stack(b, triangle, size, size), across = transpose_of(b, values);
  Value least = times(b, at_least(b, pivot_size(b, across), epsilon * epsilon), epsilon);
  Loop loop = ir_for(b, size, &x, 1);
  Value i = step_from_end(b, &loop, size), is_later = ir_gt(b, column_numbers(b, x), i);
  Value row = transpose_of(b, keep_where(b, is_later, row_at(b, triangle, i)));
  Value gap = ir_sub(b, across, row_at(b, values, i));
  gap = ir_select(b, ir_lt(b, pivot_size(b, gap), least), as_complex(b, least), gap);
  Value solved = ir_div(b, column_sums(b, ir_mul(b, row, x)), gap);
  x = ir_select(b, ir_and(b, is_later, ir_eq(b, row_numbers(b, x), i)), solved, x);
  x = divided_by(b, x, at_least(b, pivot_size(b, solved), 1));
  ir_end_for(b, &loop);
  return x;
}

/* Turns each column so that its largest element is real and positive. */
static Value with_real_peaks(Builder *b, Value x) {
  Value peaks = reduce_extreme(b, PRIM_MAX, ir_abs(b, x), ROW_AXIS).positions;
  peaks = ir_unsqueeze(b, peaks, ROW_AXIS);
  x = ir_mul(b, x, conjugate_of(b, phase_of(b, row_picked(b, x, peaks))));
  return ir_select(b, ir_eq(b, row_numbers(b, x), peaks), as_complex(b, ir_real(b, x)), x);
}

Eigen general_eigen(Builder *b, Value x, bool wants_vectors, Value *out_has_failed) {
  bool is_real = has_kind(b, x, KIND_FLOAT);
  Value weights;
  x = balanced(b, x, &weights);
  Value scale = binary_scale(b, x, DIMS(ROW_AXIS, COLUMN_AXIS));
  Similar schur =
      schur_form(b, hessenberg_form(b, divided_by(b, x, scale), wants_vectors), out_has_failed);
  Value values = is_real ? split_blocks(b, &schur) : diagonal_of(b, schur.matrix);
  Eigen eigen = {scaled_by(b, values, scale)};
  if (!wants_vectors) return eigen;
  Value vectors = triangular_eigenvectors(b, schur.matrix, values);
  vectors = scaled_by(b, ir_matmul_exact(b, adjoint_of(b, schur.basis), vectors), weights);
  vectors = with_real_peaks(b, vectors);
  if (is_real) vectors = transpose_of(b, with_exact_pairs(b, transpose_of(b, vectors), values));
  eigen.vectors = divided_by(b, vectors, column_norms(b, vectors));
  return eigen;
}
