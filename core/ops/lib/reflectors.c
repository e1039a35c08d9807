#include "ops/lib/reflectors.h"

#include "ops/lib/elimination.h"
#include "ops/lib/panels.h"

static Value with_leading_one(Builder *b, Value column, Value j) {
  Value rows = row_numbers(b, column);
  return replace_where(b, ir_eq(b, rows, j), 1, keep_where(b, ir_gt(b, rows, j), column));
}

/* For a divisor near one. A complex division guards against any range, and is slow to compile. */
static Value quotient(Builder *b, Value x, Value divisor) {
  if (!has_kind(b, x, KIND_COMPLEX)) return ir_div(b, x, divisor);
  return divided_by(b, ir_mul(b, x, conjugate_of(b, divisor)), squared_modulus(b, divisor));
}

Reflector reflector_for(Builder *b, Value column, Value j, Value *out_head) {
  Value rows = row_numbers(b, column), unchanged = ir_real(b, row_at(b, column, j));
  Value is_needed = ir_and(b, ir_gt(b, rows, j), differs_from(b, column, 0));
  if (has_kind(b, column, KIND_COMPLEX))
    is_needed =
        ir_or(b, is_needed, ir_and(b, ir_eq(b, rows, j), differs_from(b, ir_imag(b, column), 0)));
  is_needed = ir_reduce_keepdim(b, PRIM_OR, is_needed, DIMS(ROW_AXIS));
  /* What is left of a matrix of low rank shrinks with each step, until it would underflow. */
  column = keep_where(b, ir_ge(b, rows, j), column);
  Value scale = binary_scale(b, column, DIMS(ROW_AXIS));
  column = divided_by(b, column, scale);
  Value first = row_at(b, column, j), norm = ir_sqrt(b, column_sums(b, squared_modulus(b, column)));
  Value head = ir_neg(b, copy_sign(b, norm, unchanged));
  Value gap = ir_sub(b, first, ir_convert(b, head, dtype_of(b, column)));
  *out_head = ir_convert(b, ir_select(b, is_needed, ir_mul(b, head, scale), unchanged),
                         dtype_of(b, column));
  return (Reflector){with_leading_one(b, keep_where(b, is_needed, quotient(b, column, gap)), j),
                     keep_where(b, is_needed, divided_by(b, ir_neg(b, gap), head))};
}

Value reflect(Builder *b, Reflector reflector, Value x, bool is_adjoint) {
  Value scale = is_adjoint ? conjugate_of(b, reflector.scale) : reflector.scale;
  Value shares = column_sums(b, ir_mul(b, conjugate_of(b, reflector.vector), x));
  return ir_sub(b, x, ir_mul(b, reflector.vector, ir_mul(b, scale, shares)));
}

/* ---- Several at once ---- */

/* The vectors of a transposed panel whose diagonal begins at `start`, as rows. Those from `end` on
 * are padding. */
static Value vectors_in(Builder *b, Value panel, Value start, int64_t end) {
  Value places = column_numbers(b, panel), heads = ir_add(b, row_numbers(b, panel), start);
  Value vectors =
      replace_where(b, ir_eq(b, places, heads), 1, keep_where(b, ir_gt(b, places, heads), panel));
  return keep_where(b, is_below(b, heads, (double)end), vectors);
}

/* The product of the reflectors is I - V T adjoint(V), with T upper triangular. The system for T
 * has a unit diagonal, so that a scale may be zero. */
static Value reflect_by_panel(Builder *b, Value vectors, Value scales, Value x, bool is_adjoint) {
  int64_t width = row_count(b, vectors);
  Value adjoint = conjugate_of(b, vectors), columns = transpose_of(b, vectors);
  Value overlaps = ir_mul(b, scales, ir_matmul_exact(b, adjoint, columns));
  Value diagonal = ir_mul(b, scales, identity_stack(b, x, width, width));
  Value mixer = solve_unit_triangular(b, overlaps, diagonal, false);
  Value shares =
      ir_matmul_exact(b, is_adjoint ? adjoint_of(b, mixer) : mixer, ir_matmul_exact(b, adjoint, x));
  return ir_sub(b, x, ir_matmul_exact(b, columns, shares));
}

/* ---- QR ---- */

/* Factors some columns, which come and go transposed so that each lies together in memory. Their
 * diagonal begins at row `start`. Rows from `rows` on are padding, as are the steps from row `end`
 * on, and no NaN may come back from either. */
static Qr qr_panel(Builder *b, Value panel, Value start, int64_t steps, int64_t rows, int64_t end) {
  Value state[] = {panel, zero_stack(b, panel, dtype_of(b, panel), steps, 1)}, head;
  Loop loop = ir_for(b, steps, state, COUNT_OF(state));
  Value x = state[0], j = ir_add(b, start, loop.step), is_real = is_below(b, j, (double)end);
  Value places = column_numbers(b, x), lines = row_numbers(b, x);
  Value column = keep_where(b, is_below(b, places, (double)rows), row_at(b, x, loop.step));
  Reflector by = reflector_for(b, transpose_of(b, column), j, &head);
  Value vector = transpose_of(b, by.vector);
  Value shares =
      ir_mul(b, conjugate_of(b, by.scale), ir_matmul_exact(b, x, conjugate_of(b, by.vector)));
  Value stored = ir_select(b, ir_eq(b, places, j), head, vector);
  Value changed =
      ir_select(b, ir_eq(b, lines, loop.step), stored, ir_sub(b, x, ir_mul(b, shares, vector)));
  Value is_due = ir_and(b, ir_and(b, ir_ge(b, lines, loop.step), is_real), ir_ge(b, places, j));
  state[0] = ir_select(b, is_due, changed, x);
  state[1] = with_rows(b, state[1], loop.step, keep_where(b, is_real, by.scale));
  ir_end_for(b, &loop);
  return (Qr){state[0], state[1]};
}

static Qr qr_by_panels(Builder *b, Value x) {
  int64_t rows = row_count(b, x), columns = column_count(b, x);
  Stages stages = plan_stages(diagonal_length(b, x), numel_of(b, x));
  x = padded_for(b, x, stages);
  Value scales = zero_stack(b, x, dtype_of(b, x), stages.padded, 1);
  for (int stage = 0; stage < stages.count; stage++) {
    int64_t done = stage_start(stages, stage), end = stages.steps - done;
    Value state[] = {corner_of(b, x, done, done), scales};
    Loop loop = ir_for(b, stage_panels(stages, stage), state, COUNT_OF(state));
    Value rest = state[0], start = times(b, loop.step, (double)stages.width);
    Qr panel = qr_panel(b, transpose_of(b, columns_at(b, rest, start, stages.width)), start,
                        stages.width, rows - done, end);
    Value reflected =
        reflect_by_panel(b, vectors_in(b, panel.packed, start, end), panel.scales, rest, true);
    Value is_due =
        ir_and(b, ir_ge(b, row_numbers(b, rest), start), ir_ge(b, column_numbers(b, rest), start));
    state[0] = with_columns(b, ir_select(b, is_due, reflected, rest), start,
                            transpose_of(b, panel.packed));
    state[1] = with_rows(b, state[1], plus(b, start, (double)done), panel.scales);
    ir_end_for(b, &loop);
    x = with_corner(b, x, state[0]);
    scales = state[1];
  }
  return (Qr){resized(b, x, rows, columns), resized(b, scales, stages.steps, 1)};
}

Qr factor_qr(Builder *b, Value x) {
  int64_t steps = diagonal_length(b, x);
  if (!numel_of(b, x)) return (Qr){x, zero_stack(b, x, dtype_of(b, x), steps, 1)};
  if (suits_panels(b, x, steps)) return qr_by_panels(b, x);
  Qr whole = qr_panel(b, transpose_of(b, x), ir_int(b, TT_I32, 0), steps, row_count(b, x), steps);
  return (Qr){transpose_of(b, whole.packed), whole.scales};
}

/* ---- Q ---- */

/* If x starts as the identity, a reflector changes no column before its own. */
static Value multiply_by_panels(Builder *b, Qr qr, Value x, bool is_adjoint, bool is_identity) {
  /* Products are all there is to do, so the masked part costs less than in a factorisation. */
  Stages stages = plan_stages(row_count(b, qr.scales), numel_of(b, x) / 16);
  Value packed = transpose_of(b, resized(b, qr.packed, row_count(b, x), stages.padded));
  Value scales = resized(b, qr.scales, stages.padded, 1);
  for (int i = 0; i < stages.count; i++) {
    int stage = is_adjoint ? i : stages.count - 1 - i;
    int64_t done = stage_start(stages, stage), panels = stage_panels(stages, stage);
    Value rest = corner_of(b, x, done, is_identity ? done : 0),
          own = corner_of(b, packed, done, done);
    Loop loop = ir_for(b, panels, &rest, 1);
    Value start =
        times(b, is_adjoint ? loop.step : step_from_end(b, &loop, panels), (double)stages.width);
    Value vectors = vectors_in(b, rows_at(b, own, start, stages.width), start, stages.steps - done);
    rest =
        reflect_by_panel(b, vectors, rows_at(b, scales, plus(b, start, (double)done), stages.width),
                         rest, is_adjoint);
    ir_end_for(b, &loop);
    x = with_corner(b, x, rest);
  }
  return x;
}

static Value multiply(Builder *b, Qr qr, Value x, bool is_adjoint, bool is_identity) {
  int64_t steps = row_count(b, qr.scales);
  if (!steps || !numel_of(b, x)) return x;
  if (suits_panels(b, x, steps)) return multiply_by_panels(b, qr, x, is_adjoint, is_identity);
  Loop loop = ir_for(b, steps, &x, 1);
  Value j = is_adjoint ? loop.step : step_from_end(b, &loop, steps);
  Reflector reflector = {with_leading_one(b, column_at(b, qr.packed, j), j),
                         row_at(b, qr.scales, j)};
  x = reflect(b, reflector, x, is_adjoint);
  ir_end_for(b, &loop);
  return x;
}

Value multiply_by_q(Builder *b, Qr qr, Value x, bool is_adjoint) {
  return multiply(b, qr, x, is_adjoint, false);
}

Value q_of(Builder *b, Qr qr, int64_t columns) {
  return multiply(b, qr, identity_stack(b, qr.packed, row_count(b, qr.packed), columns), false,
                  true);
}

Value r_of(Builder *b, Qr qr, int64_t rows) {
  return triangle_of(b, PRIM_LE, ir_narrow(b, qr.packed, ROW_AXIS, 0, rows));
}
