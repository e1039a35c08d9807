#include "ops/lib/reflectors.h"

static Value with_leading_one(Builder *b, Value column, Value j) {
  Value rows = row_numbers(b, column);
  return replace_where(b, ir_eq(b, rows, j), 1, keep_where(b, ir_gt(b, rows, j), column));
}

Reflector reflector_for(Builder *b, Value column, Value j, Value *out_head) {
  Value rows = row_numbers(b, column), first = row_at(b, column, j), real = ir_real(b, first);
  Value tail = keep_where(b, ir_gt(b, rows, j), column);
  Value is_needed = ir_reduce_keepdim(b, PRIM_OR, differs_from(b, tail, 0), DIMS(ROW_AXIS));
  if (has_kind(b, column, KIND_COMPLEX))
    is_needed = ir_or(b, is_needed, differs_from(b, ir_imag(b, first), 0));
  Value norm = column_norms(b, keep_where(b, ir_ge(b, rows, j), column));
  Value head = ir_neg(b, copy_sign(b, norm, real));
  Value gap = ir_sub(b, first, ir_convert(b, head, dtype_of(b, column)));
  *out_head = ir_convert(b, ir_select(b, is_needed, head, real), dtype_of(b, column));
  return (Reflector){with_leading_one(b, keep_where(b, is_needed, ir_div(b, tail, gap)), j),
                     keep_where(b, is_needed, divided_by(b, ir_neg(b, gap), head))};
}

Value reflect(Builder *b, Reflector reflector, Value x, bool is_adjoint) {
  Value scale = is_adjoint ? conjugate_of(b, reflector.scale) : reflector.scale;
  Value shares = column_sums(b, ir_mul(b, conjugate_of(b, reflector.vector), x));
  return ir_sub(b, x, ir_mul(b, reflector.vector, ir_mul(b, scale, shares)));
}

Qr factor_qr(Builder *b, Value x) {
  int64_t steps = diagonal_length(b, x);
  Value carried[] = {x, zero_stack(b, x, dtype_of(b, x), steps, 1)};
  if (!numel_of(b, x)) return (Qr){carried[0], carried[1]};
  Loop loop = ir_for(b, steps, carried, COUNT_OF(carried));
  Value j = loop.step, rows = row_numbers(b, x), columns = column_numbers(b, x), head;
  x = carried[0];
  Reflector reflector = reflector_for(b, column_at(b, x, j), j, &head);
  Value stored = ir_select(b, ir_eq(b, rows, j), head, reflector.vector);
  Value changed = ir_select(b, ir_eq(b, columns, j), stored, reflect(b, reflector, x, true));
  carried[0] = ir_select(b, ir_and(b, ir_ge(b, rows, j), ir_ge(b, columns, j)), changed, x);
  carried[1] = ir_select(b, ir_eq(b, row_numbers(b, carried[1]), j), reflector.scale, carried[1]);
  ir_end_for(b, &loop);
  return (Qr){carried[0], carried[1]};
}

Value multiply_by_q(Builder *b, Qr qr, Value x, bool is_adjoint) {
  int64_t steps = row_count(b, qr.scales);
  if (!steps || !numel_of(b, x)) return x;
  Loop loop = ir_for(b, steps, &x, 1);
  Value j = is_adjoint ? loop.step : step_from_end(b, &loop, steps);
  Reflector reflector = {with_leading_one(b, column_at(b, qr.packed, j), j),
                         row_at(b, qr.scales, j)};
  x = reflect(b, reflector, x, is_adjoint);
  ir_end_for(b, &loop);
  return x;
}

Value q_of(Builder *b, Qr qr, int64_t columns) {
  return multiply_by_q(b, qr, identity_stack(b, qr.packed, row_count(b, qr.packed), columns),
                       false);
}

Value r_of(Builder *b, Qr qr, int64_t rows) {
  return triangle_of(b, PRIM_LE, ir_narrow(b, qr.packed, ROW_AXIS, 0, rows));
}
