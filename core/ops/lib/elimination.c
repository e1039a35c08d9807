#include "ops/lib/elimination.h"

#include "ops/lib/panels.h"
#include "ops/lib/reducing.h"

/* Above this size the compiler's blocked solve, which runs on the matrix unit, is worth its longer
 * compile. Up to it, a plain loop also rounds as LAPACK does. */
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

/* Makes rows of the upper factor from rows whose diagonal begins at column `start`, and from which
 * all earlier rows have been taken. `first` is how many of those there are. Like LAPACK, it stops
 * at the first pivot that is not positive, and leaves that in its place. */
static Value cholesky_panel(Builder *b, Value panel, Value start, Value first, Value *info) {
  int64_t width = row_count(b, panel);
  Value state[] = {zero_stack(b, panel, dtype_of(b, panel), width, column_count(b, panel)), *info};
  Loop loop = ir_for(b, width, state, COUNT_OF(state));
  Value j = ir_add(b, start, loop.step), columns = column_numbers(b, panel);
  Value original = row_at(b, panel, loop.step);
  Value row =
      ir_sub(b, original, ir_matmul_exact(b, adjoint_of(b, column_at(b, state[0], j)), state[0]));
  Value pivot = ir_real(b, column_at(b, row, j)), root = ir_sqrt(b, pivot);
  Value is_positive = is_above(b, pivot, 0), is_running = is_equal_to(b, state[1], 0);
  Value beyond = ir_select(b, is_positive, divided_by(b, row, root), original);
  Value diagonal = ir_convert(b, ir_select(b, is_positive, root, pivot), dtype_of(b, panel));
  row = ir_select(b, is_running, ir_select(b, ir_eq(b, columns, j), diagonal, beyond), original);
  state[0] = with_rows(b, state[0], loop.step, keep_where(b, ir_ge(b, columns, j), row));
  state[1] = ir_select(b, ir_and(b, is_running, ir_not(b, is_positive)),
                       plus(b, ir_add(b, first, loop.step), 1), state[1]);
  ir_end_for(b, &loop);
  *info = state[1];
  return state[0];
}

/* The factor's rows are zero until they are made, so the products need no mask. */
static Value cholesky_by_panels(Builder *b, Value x, Value *info) {
  int64_t size = row_count(b, x);
  Stages stages = plan_stages(size, 8 * numel_of(b, x)); /* these compile quickly */
  x = padded_for(b, x, stages);
  x = ir_select(b, is_below(b, row_numbers(b, x), (double)size), x,
                identity_stack(b, x, stages.padded, stages.padded));
  Value upper = zero_stack(b, x, dtype_of(b, x), 0, stages.padded);
  for (int stage = 0; stage < stages.count; stage++) {
    int64_t done = stage_start(stages, stage);
    upper = resized(b, upper, stage_start(stages, stage + 1), stages.padded);
    Value rest = corner_of(b, x, done, done), state[] = {corner_of(b, upper, 0, done), *info};
    Loop loop = ir_for(b, stage_panels(stages, stage), state, COUNT_OF(state));
    Value start = times(b, loop.step, (double)stages.width), first = plus(b, start, (double)done);
    Value above = adjoint_of(b, columns_at(b, state[0], start, stages.width));
    Value known = keep_where(b, is_equal_to(b, state[1], 0), ir_matmul_exact(b, above, state[0]));
    Value panel = ir_sub(b, rows_at(b, rest, start, stages.width), known);
    state[0] = with_rows(b, state[0], first, cholesky_panel(b, panel, start, first, &state[1]));
    ir_end_for(b, &loop);
    upper = with_corner(b, upper, state[0]);
    *info = state[1];
  }
  return resized(b, upper, size, size);
}

Cholesky factor_cholesky(Builder *b, Value x) {
  Value info = zero_stack(b, x, TT_I32, 1, 1), zero = ir_int(b, TT_I32, 0);
  if (!numel_of(b, x)) return (Cholesky){x, info};
  /* Rows are what lies together in memory. This factors the conjugate, as U' U. */
  x = transpose_of(b, triangle_of(b, PRIM_GE, x));
  Value upper = suits_panels(b, x, row_count(b, x)) ? cholesky_by_panels(b, x, &info)
                                                    : cholesky_panel(b, x, zero, zero, &info);
  return (Cholesky){transpose_of(b, upper), info};
}

/* ---- LU ---- */

/* Some columns of a matrix, factored. */
typedef struct LuPanel {
  Value columns; /* transposed, so that each lies together in memory */
  Value pivots;
  Value order; /* in which the swaps have left the rows */
} LuPanel;

/* The first position is a scalar, and the second is each matrix's own. */
static Value swap_columns(Builder *b, Value x, Value first, Value second) {
  Value columns = column_numbers(b, x);
  return ir_select(b, ir_eq(b, columns, first), lines_taken(b, x, COLUMN_AXIS, second),
                   ir_select(b, ir_eq(b, columns, second), column_at(b, x, first), x));
}

/* The diagonal begins at row `start`. Rows from `rows` on are padding, as are the steps from row
 * `end` on, and neither may cause a swap. */
static LuPanel lu_panel(Builder *b, Value panel, Value start, int64_t steps, int64_t rows,
                        int64_t end) {
  int64_t length = column_count(b, panel), batch = size_of(b, panel, BATCH_AXIS);
  Value state[] = {panel, zero_stack(b, panel, TT_I32, steps, 1),
                   ir_iota(b, TT_I32, DIMS(batch, 1, length), COLUMN_AXIS)};
  Loop loop = ir_for(b, steps, state, COUNT_OF(state));
  Value x = state[0], j = ir_add(b, start, loop.step);
  Value places = column_numbers(b, x), lines = row_numbers(b, x);
  Value column = row_at(b, x, loop.step), is_pending = ir_ge(b, places, j);
  Value sizes =
      replace_where(b, ir_not(b, ir_and(b, is_pending, is_below(b, places, (double)rows))), -1,
                    pivot_size(b, column));
  Value pivot =
      ir_unsqueeze(b, reduce_extreme(b, PRIM_MAX, sizes, COLUMN_AXIS).positions, ROW_AXIS);
  pivot = ir_select(b, is_below(b, j, (double)end), pivot, j);
  Value row = lines_taken(b, x, COLUMN_AXIS, pivot), swapped = swap_columns(b, x, j, pivot);
  Value multipliers =
      ir_div(b, swap_columns(b, column, j, pivot), nonzero_or_one(b, row_at(b, row, loop.step)));
  /* Rounded, and not in a fused multiply-add, the product more often cancels exactly in a singular
   * matrix of small integers, which is then reported as singular. */
  Value update = keep_where(b, ir_gt(b, lines, loop.step), ir_mul(b, multipliers, row));
  Value below = ir_select(b, ir_eq(b, lines, loop.step), multipliers, ir_sub(b, swapped, update));
  state[0] = ir_select(b, ir_gt(b, places, j), below, swapped);
  state[1] = with_rows(b, state[1], loop.step, pivot);
  state[2] = swap_columns(b, state[2], j, pivot);
  ir_end_for(b, &loop);
  return (LuPanel){state[0], state[1], transpose_of(b, state[2])};
}

/* Brings the rest of x up to date with a panel that begins at `start`. */
static Value eliminate_panel(Builder *b, Value x, LuPanel panel, Value start) {
  int64_t width = row_count(b, panel.columns);
  Value end = plus(b, start, (double)width), columns = transpose_of(b, panel.columns);
  Value is_right = ir_ge(b, column_numbers(b, x), end), is_lower = ir_ge(b, row_numbers(b, x), end);
  x = reorder_rows(b, x, panel.order);
  Value top = rows_at(b, x, start, width);
  Value upper = solve_unit_triangular(b, rows_at(b, columns, start, width), top, true);
  Value rest = ir_sub(b, x, ir_matmul_exact(b, columns, upper));
  x = ir_select(b, ir_and(b, is_right, is_lower), rest, x);
  return with_columns(b, with_rows(b, x, start, ir_select(b, is_right, upper, top)), start,
                      columns);
}

static Lu lu_by_panels(Builder *b, Value x) {
  int64_t rows = row_count(b, x), columns = column_count(b, x), batch = size_of(b, x, BATCH_AXIS);
  Stages stages = plan_stages(diagonal_length(b, x), numel_of(b, x));
  x = padded_for(b, x, stages);
  Value pivots = zero_stack(b, x, TT_I32, stages.padded, 1);
  for (int stage = 0; stage < stages.count; stage++) {
    int64_t done = stage_start(stages, stage), length = row_count(b, x) - done;
    Value state[] = {corner_of(b, x, done, done), pivots,
                     ir_iota(b, TT_I32, DIMS(batch, length, 1), ROW_AXIS)};
    Loop loop = ir_for(b, stage_panels(stages, stage), state, COUNT_OF(state));
    Value start = times(b, loop.step, (double)stages.width);
    LuPanel panel = lu_panel(b, transpose_of(b, columns_at(b, state[0], start, stages.width)),
                             start, stages.width, rows - done, stages.steps - done);
    state[0] = eliminate_panel(b, state[0], panel, start);
    state[1] =
        with_rows(b, state[1], plus(b, start, (double)done), plus(b, panel.pivots, (double)done));
    state[2] = reorder_rows(b, state[2], panel.order);
    ir_end_for(b, &loop);
    Value left = reorder_rows(b, resized(b, corner_of(b, x, done, 0), length, done), state[2]);
    x = with_corner(b, x, ir_concat(b, (Value[]){left, state[0]}, 2, COLUMN_AXIS));
    pivots = state[1];
  }
  return (Lu){resized(b, x, rows, columns), resized(b, pivots, stages.steps, 1)};
}

Lu factor_lu(Builder *b, Value x) {
  int64_t steps = diagonal_length(b, x);
  if (!numel_of(b, x)) return (Lu){x, zero_stack(b, x, TT_I32, steps, 1)};
  if (suits_panels(b, x, steps)) return lu_by_panels(b, x);
  LuPanel whole =
      lu_panel(b, transpose_of(b, x), ir_int(b, TT_I32, 0), steps, row_count(b, x), steps);
  return (Lu){transpose_of(b, whole.columns), whole.pivots};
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
