#include "ops/lib/elimination.h"

#include "ops/lib/reducing.h"

/* Above this size the compiler's blocked routines, which run on the matrix unit, are worth their
 * longer compile. Up to it, a plain loop also rounds as LAPACK does. */
enum { LARGEST_UNBLOCKED = 64 };

/* ---- Triangular systems ---- */

static Value substitute(Builder *b, Value matrix, Value x, Triangular form) {
  int64_t size = row_count(b, matrix);
  Loop loop = ir_for(b, size, &x, 1);
  Value j = form.is_lower ? loop.step : step_from_end(b, &loop, size);
  Value column = column_at(b, matrix, j), solved = row_at(b, x, j), rows = row_numbers(b, x);
  if (!form.has_unit_diagonal) solved = ir_div(b, solved, row_at(b, column, j));
  Value is_pending = ir_binary(b, form.is_lower ? PRIM_GT : PRIM_LT, rows, j);
  x = ir_select(b, is_pending, ir_sub(b, x, ir_mul(b, column, solved)),
                ir_select(b, ir_eq(b, rows, j), solved, x));
  ir_end_for(b, &loop);
  return x;
}

Value solve_triangular(Builder *b, Value matrix, Value right_side, Triangular form) {
  if (!numel_of(b, right_side)) return right_side;
  if (row_count(b, matrix) > LARGEST_UNBLOCKED)
    return ir_triangular_solve(b, matrix, right_side, form);
  if (form.is_left) return substitute(b, matrix, right_side, form);
  form.is_lower = !form.is_lower;
  return transpose_of(b, substitute(b, transpose_of(b, matrix), transpose_of(b, right_side), form));
}

Value solve_unit_triangular(Builder *b, Value matrix, Value right_side, bool is_lower) {
  Triangular form = {.is_left = true, .is_lower = is_lower, .has_unit_diagonal = true};
  return solve_triangular(b, matrix, right_side, form);
}

Value first_zero_on_diagonal(Builder *b, Value x) {
  return first_marked(b, is_equal_to(b, diagonal_of(b, x), 0));
}

/* ---- Cholesky ---- */

/* Like LAPACK, it stops at the first pivot that is not positive, and leaves that in its place. */
static void cholesky_by_columns(Builder *b, Value x, Value no_failure, Value *out_factors) {
  Value *lower = &out_factors[0], *info = &out_factors[1];
  *lower = triangle_of(b, PRIM_GE, x);
  *info = no_failure;
  Loop loop = ir_for(b, row_count(b, x), out_factors, 2);
  Value j = loop.step, rows = row_numbers(b, x), original = column_at(b, *lower, j);
  Value products = ir_mul(b, *lower, conjugate_of(b, row_at(b, *lower, j)));
  Value known = row_sums(b, keep_where(b, ir_lt(b, column_numbers(b, x), j), products));
  Value column = ir_sub(b, original, known);
  Value pivot = ir_real(b, row_at(b, column, j)), root = ir_sqrt(b, pivot);
  Value is_positive = is_above(b, pivot, 0), is_running = is_equal_to(b, *info, 0);
  Value below = ir_select(b, is_positive, divided_by(b, column, root), original);
  Value diagonal = ir_convert(b, ir_select(b, is_positive, root, pivot), dtype_of(b, x));
  column = ir_select(b, ir_eq(b, rows, j), diagonal, keep_where(b, ir_gt(b, rows, j), below));
  *lower = with_column(b, *lower, j, ir_select(b, is_running, column, original));
  *info = ir_select(b, ir_and(b, is_running, ir_not(b, is_positive)), plus(b, j, 1), *info);
  ir_end_for(b, &loop);
}

/* The primitive does not tell where it failed, so then the loop runs after all. */
static void cholesky_by_blocks(Builder *b, Value x, Value no_failure, Value *out_factors) {
  Value lower = ir_cholesky(b, hermitian_from_lower(b, x)), branches[2], slow[2];
  Value has_failed = any_of(b, ir_not(b, is_above(b, ir_real(b, diagonal_of(b, lower)), 0)));
  branches[0] = ir_block_end(b, ir_block(b, NULL, 0, NULL), (Value[]){lower, no_failure}, 2);
  Value begun = ir_block(b, NULL, 0, NULL);
  cholesky_by_columns(b, x, no_failure, slow);
  branches[1] = ir_block_end(b, begun, slow, 2);
  ir_case(b, ir_convert(b, has_failed, TT_I32), branches, 2, out_factors);
}

Cholesky factor_cholesky(Builder *b, Value x) {
  Value factors[2] = {0}, no_failure = zero_stack(b, x, TT_I32, 1, 1);
  if (!numel_of(b, x)) return (Cholesky){x, no_failure};
  if (row_count(b, x) > LARGEST_UNBLOCKED)
    cholesky_by_blocks(b, x, no_failure, factors);
  else
    cholesky_by_columns(b, x, no_failure, factors);
  return (Cholesky){factors[0], factors[1]};
}

/* ---- LU ---- */

/* Clears column j below a pivot that is in place, and keeps the multipliers there. */
static Value eliminate(Builder *b, Value x, Value j) {
  Value row = row_at(b, x, j), pivot = column_at(b, row, j), columns = column_numbers(b, x);
  Value multipliers = ir_div(b, column_at(b, x, j), nonzero_or_one(b, pivot));
  /* Masking the product keeps it out of a fused multiply-add. Rounded, it more often cancels
   * exactly in a singular matrix of small integers, which is then reported as singular. */
  Value update = keep_where(b, ir_gt(b, columns, j), ir_mul(b, multipliers, row));
  Value below = ir_select(b, ir_eq(b, columns, j), multipliers, ir_sub(b, x, update));
  return ir_select(b, ir_gt(b, row_numbers(b, x), j), below, x);
}

Lu factor_lu(Builder *b, Value x) {
  int64_t steps = diagonal_length(b, x);
  Value carried[] = {x, zero_stack(b, x, TT_I32, steps, 1)};
  if (!numel_of(b, x)) return (Lu){carried[0], carried[1]};
  Loop loop = ir_for(b, steps, carried, COUNT_OF(carried));
  Value j = loop.step, sizes = pivot_size(b, column_at(b, carried[0], j));
  sizes = replace_where(b, ir_lt(b, row_numbers(b, x), j), -1, sizes);
  Value pivot = ir_unsqueeze(b, reduce_extreme(b, PRIM_MAX, sizes, ROW_AXIS).positions, ROW_AXIS);
  carried[0] = eliminate(b, swap_rows(b, carried[0], j, pivot), j);
  carried[1] = ir_select(b, ir_eq(b, row_numbers(b, carried[1]), j), pivot, carried[1]);
  ir_end_for(b, &loop);
  return (Lu){carried[0], carried[1]};
}

Value pivoted_order(Builder *b, Value pivots, int64_t rows, bool is_inverse) {
  Value order = ir_iota(b, TT_I32, DIMS(size_of(b, pivots, BATCH_AXIS), rows, 1), ROW_AXIS);
  if (!numel_of(b, pivots)) return order;
  int64_t steps = row_count(b, pivots);
  Loop loop = ir_for(b, steps, &order, 1);
  Value j = is_inverse ? step_from_end(b, &loop, steps) : loop.step;
  order = swap_rows(b, order, j, row_at(b, pivots, j));
  ir_end_for(b, &loop);
  return order;
}

Value solve_lu(Builder *b, Lu lu, Value right_side, bool is_adjoint) {
  Value order = pivoted_order(b, lu.pivots, row_count(b, lu.packed), is_adjoint);
  if (is_adjoint) {
    Value adjoint = adjoint_of(b, lu.packed);
    Value halfway = solve_triangular(b, adjoint, right_side, LOWER_TRIANGLE);
    return reorder_rows(b, solve_unit_triangular(b, adjoint, halfway, false), order);
  }
  Value halfway = solve_unit_triangular(b, lu.packed, reorder_rows(b, right_side, order), true);
  return solve_triangular(b, lu.packed, halfway, UPPER_TRIANGLE);
}
