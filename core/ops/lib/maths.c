#include "ops/lib/maths.h"

Value replace_where(Builder *b, Value condition, double number, Value x) {
  return ir_select(b, condition, ir_like(b, x, number), x);
}

Value keep_where(Builder *b, Value condition, Value x) {
  return ir_select(b, condition, x, ir_like(b, x, 0));
}

Value one_minus(Builder *b, Value x) { return ir_sub(b, ir_like(b, x, 1), x); }
Value reciprocal_of(Builder *b, Value x) { return ir_div(b, ir_like(b, x, 1), x); }
Value square_of(Builder *b, Value x) { return ir_mul(b, x, x); }

static Value nowhere(Builder *b, Value x) { return ir_full(b, TT_BOOL, shape_of(b, x), 0); }

Value is_nan(Builder *b, Value x) {
  return has_kind(b, x, KIND_INEXACT) ? ir_ne(b, x, x) : nowhere(b, x);
}

static Value is_real_infinite(Builder *b, Value x) {
  return is_equal_to(b, ir_abs(b, ir_convert(b, x, dtype_opmath(dtype_of(b, x)))), INFINITY);
}

Value is_infinite(Builder *b, Value x) {
  if (has_kind(b, x, KIND_EXACT)) return nowhere(b, x);
  if (has_kind(b, x, KIND_FLOAT)) return is_real_infinite(b, x);
  return ir_or(b, is_real_infinite(b, ir_real(b, x)), is_real_infinite(b, ir_imag(b, x)));
}

Value absolute(Builder *b, Value x) {
  return has_kind(b, x, KIND_BOOLEAN | KIND_UNSIGNED) ? x : ir_abs(b, x);
}

Value conjugate_of(Builder *b, Value x) {
  if (!has_kind(b, x, KIND_COMPLEX)) return x;
  return ir_complex(b, ir_real(b, x), ir_neg(b, ir_imag(b, x)));
}

Value has_sign_bit(Builder *b, Value x) {
  if (has_kind(b, x, KIND_EXACT)) return is_below(b, x, 0);
  /* A TPU cannot reinterpret a float64, and rounding keeps the sign. */
  Value bits = ir_bitcast(b, ir_convert(b, x, TT_F32), TT_I32);
  return is_below(b, bits, 0);
}

Value copy_sign(Builder *b, Value magnitude, Value sign) {
  Value size = ir_abs(b, magnitude);
  return ir_select(b, has_sign_bit(b, sign), ir_neg(b, size), size);
}

Value round_toward_zero(Builder *b, Value x) {
  if (has_kind(b, x, KIND_EXACT)) return x;
  return ir_select(b, is_below(b, x, 0), ir_ceil(b, x), ir_floor(b, x));
}

Value log_sum_of_exps(Builder *b, Value x, Value y) {
  Value x_part = ir_real(b, x);
  Value y_part = ir_real(b, y);
  Value is_x_larger = ir_ge(b, x_part, y_part);
  Value larger = ir_select(b, is_x_larger, x, y);
  Value smaller = ir_select(b, is_x_larger, y, x);
  Value sum = ir_add(b, larger, ir_log1p(b, ir_exp(b, ir_sub(b, smaller, larger))));
  Value is_same_infinity = ir_and(b, ir_eq(b, x_part, y_part), is_infinite(b, x_part));
  return ir_select(b, is_same_infinity, x, sum);
}

Value normal_quantile(Builder *b, Value share) {
  return times(b, ir_erfinv(b, plus(b, times(b, share, 2), -1)), M_SQRT2);
}

Value polynomial(Builder *b, Value x, const double *coefficients, int count) {
  Value sum = ir_like(b, x, coefficients[count - 1]);
  for (int k = count - 2; k >= 0; k--) sum = plus(b, ir_mul(b, sum, x), coefficients[k]);
  return sum;
}
